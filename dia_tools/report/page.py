"""The self-contained HTML report, with embedded script, styles, data and images."""

import json
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.report.json_values import convert_to_json_list
from dia_tools.report.light_curves import Curve
from dia_tools.score.matching import get_signs

MAX_ROWS = 5000
_PAGE_COLUMNS = (
    *("image_id", "method", "id", "ra", "dec", "mjd", "filter", "flux", "snr", "mag", "flags"),
    *("p_real", "is_real", "object_id", "n_epochs", "match_name", "match_separation", "label"),
    *(
        "is_mover",
        "track_speed",
        "track_angle",
        "object_name",
        "object_origin",
        "coadd_snr",
        "curve",
    ),
    *(
        "chi2",
        "best_period",
        "period_fap",
        "mag_rate",
        "mag_rate_err",
        "object_rank",
        "rank_score",
        "veto_reason",
        "veto_name",
    ),
    *("credible_level", "host_name", "host_offset", "distance_sigma", "abs_mag"),
)


@dataclass(frozen=True)
class Page:
    """The content of a report. `csv_lines` and `stamps` have an item for each of `rows`."""

    rows: Table  # objects or candidates, best first; `curve` indexes `curves`, or is -1
    total: int  # including those that are not displayed
    csv_header: str
    csv_lines: Sequence[Sequence[str]]  # what a label of the row applies to, for export
    stamps: Sequence[Sequence[str] | None]  # new, reference, difference, significance; may be ""
    frames: Table
    curves: Sequence[Curve]
    title: str
    sky_map: dict[str, Any] | None = None


def rank_candidates(table: Table) -> Array:
    """Return the row indices of `table`, best first.

    The order of dia-rank is kept. Otherwise candidates are sorted by p_real and then |snr|, and
    the objects of a series by chi2, with the given positions first and the rejected ones last.
    """
    strength = np.abs(table.get("snr"))
    if "object_rank" in table:
        return np.lexsort((-strength, table["object_rank"]))
    if "chi2" in table and "object_origin" in table:
        variability = np.where(np.isnan(table["chi2"]), strength**2, table["chi2"])
        return np.lexsort(
            (-variability, table.get("is_real") == 0, table["object_origin"] != "target")
        )
    return np.lexsort((-strength, -table.get("p_real")))


def render_page(page: Page) -> str:
    """Return the HTML of `page`."""
    rows = page.rows
    columns = dict(rows.select(_PAGE_COLUMNS).columns)
    columns |= {"x": rows["x"] + 1, "y": rows["y"] + 1, "sign": get_signs(rows)}
    csv = _format_json({"header": page.csv_header, "lines": page.csv_lines})
    data = {
        "title": page.title,
        "key": sha256(csv.encode()).hexdigest()[:16],
        "total": page.total,
        "frames": {name: convert_to_json_list(page.frames[name]) for name in page.frames.columns},
        "columns": {name: convert_to_json_list(values) for name, values in columns.items()},
        "curves": page.curves,
        "stamps": page.stamps,
        "skyMap": page.sky_map,
    }
    parts = {
        kind: files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    }
    return Template(parts["html"]).substitute(
        style=parts["css"],
        script=parts["js"],
        script_hash=b64encode(sha256(parts["js"].encode()).digest()).decode(),
        data=_format_json(data),
        csv=csv,
    )


def _format_json(value: Any) -> str:
    """Return `value` as JSON. Escaping "<" prevents table text from closing the script element."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).replace("<", r"\u003c")
