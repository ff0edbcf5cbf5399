"""The five combinations of subtraction and detection (routes) in section 4 of the paper."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dia_tools.align import align
from dia_tools.core.columns.features import SETS
from dia_tools.core.errors import DiaError
from dia_tools.core.frame import Frame
from dia_tools.core.image import Image
from dia_tools.core.table import Table
from dia_tools.detect import detect
from dia_tools.learn.features import add_features
from dia_tools.subtract import METHODS

THRESHOLD = 3.5
# Each route's --method of dia-subtract and --route of dia-detect
ROUTES = {
    "Z": ("zackay", "difference"),
    "B": ("bramich", "difference"),
    "A": ("hotpants", "difference"),
    "S_sep": ("zackay", "sep"),
    "S_3.5": ("zackay", "pixels"),
}
MEASUREMENT_COLUMNS = ("image_id", "id", "x", "y", "sign", "flux", "snr", "mag")
COLUMNS = (*MEASUREMENT_COLUMNS, *SETS["paper"], *SETS["portable"])


def make_empty_candidates() -> Table:
    return Table({name: np.empty(0, object if name == "image_id" else float) for name in COLUMNS})


def run_routes(ref: Frame | Image, new: Frame) -> tuple[dict[str, Table], str]:
    """Return each route's candidates, and the error messages of failed stages.

    A failed route has no candidates, so that all five are scored on the same injections.
    """
    tables = dict.fromkeys(ROUTES, make_empty_candidates())
    causes: list[str] = []
    with _record_error(causes, "align"):
        pair = align(ref, new)
        for method, subtract in METHODS.items():
            with _record_error(causes, method):
                difference = subtract(pair)
                for name, (route_method, route) in ROUTES.items():
                    if route_method == method:
                        candidates = add_features(detect(difference, THRESHOLD, route))
                        tables[name] = candidates.select(COLUMNS)
    return tables, "; ".join(causes)


@contextmanager
def _record_error(causes: list[str], stage: str) -> Iterator[None]:
    try:
        yield
    except DiaError as error:
        causes.append(f"{stage}: {error}")
