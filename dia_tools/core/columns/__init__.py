"""The registry of table columns, which also generates docs/columns.md."""

from collections.abc import Collection

from dia_tools.core.columns import (
    calibration,
    candidates,
    features,
    groups,
    measurements,
    ranking,
    scores,
    series,
    truth,
)
from dia_tools.core.columns.column import Column

SECTIONS = (candidates, measurements, features, groups, series, ranking, calibration, truth, scores)
REGISTRY: dict[str, Column] = {
    column.name: column for section in SECTIONS for column in section.COLUMNS
}
NUMERIC_COLUMNS = frozenset(name for name, column in REGISTRY.items() if column.format != "s")
# Users' own tables have such names too, so they count only beside one that a command always writes.
_MARKED_NAMES = {
    frozenset(column.name for column in ranking.COLUMNS): {"object_rank"},
    frozenset({"chi2", "footprint", "flux_scale"}): {"object_origin", "frame_file"},
}


def get_registered_names(header: Collection[str]) -> Collection[str]:
    """Return the names that have their registered meaning in a table with the columns `header`."""
    unmarked = (names for names, markers in _MARKED_NAMES.items() if markers.isdisjoint(header))
    return frozenset(REGISTRY).difference(*unmarked)
