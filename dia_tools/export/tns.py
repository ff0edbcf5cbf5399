"""Bulk AT reports for the Transient Name Server, with the keys of its TNS 2.0 manual."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dia_tools.core.errors import DataError, UsageError
from dia_tools.core.table import Table
from dia_tools.export.selection import compute_total_errors, format_time, get_band_code
from dia_tools.group.observations import Objects, get_times
from dia_tools.score.grouping import group_rows, list_group_members

_MAX_OBJECTS, _MAX_POINTS = 100, 10
_OTHER_ID, _POSSIBLE_SUPERNOVA_ID = "0", "1"
_UNIT_IDS = {"ab": "1", "vega": "3"}
_SLOAN_FILTER_IDS = {"u": "20", "g": "21", "r": "22", "i": "23", "z": "24"}


@dataclass(frozen=True)
class TnsSettings:
    reporter: str
    group_id: int
    mag_system: str  # a key of _UNIT_IDS
    instrument_id: int = 0
    name: str = ""
    archive_remarks: str = ""


def format_tns(objects: Objects, settings: TnsSettings, bands: Mapping[str, str]) -> str:
    """Return the JSON report of `objects`; `bands` maps filter names to the TNS's filter ids."""
    table = objects.table
    if invalid_ids := [code for code in bands.values() if not code.isdecimal()]:
        raise UsageError(
            f"--band has the code '{invalid_ids[0]}'; the TNS's filter ids are numbers"
        )
    if not 0 < len(objects) <= _MAX_OBJECTS:
        raise DataError(
            f"{table.name}: {len(objects)} objects to report; the TNS takes 1 to {_MAX_OBJECTS}: "
            "select them with --top or --id"
        )
    get_times(objects.observations)
    (ra, dec), ids, reports = objects.compute_positions(), objects.get_ids(), {}
    for index, rows in enumerate(list_group_members(objects.observations["object"])):
        report: dict[str, Any] = {
            "ra": {"value": f"{round(ra[index], 6) % 360:.6f}"},
            "dec": {"value": f"{dec[index]:+.6f}"},
            "reporting_groupid": str(settings.group_id),
            "data_source_groupid": str(settings.group_id),
            "reporter": settings.reporter,
            "at_type": _POSSIBLE_SUPERNOVA_ID,
        }
        if settings.name:
            report["internal_name"] = settings.name + str(index + 1) * (len(objects) > 1)
        # A number is a row or an identifier of the user's catalog, and means nothing to the TNS.
        host_name = table["host_name"][objects.first_rows[index]] if "host_name" in table else ""
        if host_name and not host_name.isdigit():
            report["host_name"] = host_name
        curve = objects.observations.take(
            rows[np.argsort(objects.observations["mjd"][rows], kind="stable")]
        )
        label = f"{table.name}, object {ids[index]}"
        reports[str(index)] = report | _describe_light_curve(curve, settings, bands, label)
    return json.dumps({"at_report": reports}, indent=2) + "\n"


def _describe_light_curve(
    curve: Table, settings: TnsSettings, bands: Mapping[str, str], label: str
) -> dict[str, Any]:
    """Return the discovery time, last non-detection and photometry of the time-ordered `curve`."""

    def describe_epoch(table: Table, row: int) -> dict[str, str]:
        filter_name = table["filter"][row]
        return {
            "obsdate": format_time(table["mjd"][row], " "),
            "flux_unitid": _UNIT_IDS[settings.mag_system],
            "filterid": get_band_code(filter_name, bands, _SLOAN_FILTER_IDS, _OTHER_ID),
            "instrumentid": str(settings.instrument_id),
            "comments": f"Difference imaging; filter {filter_name or 'not recorded'}",
        }

    points = curve.take(np.isfinite(curve["mag"] + curve["mag_err"]))
    if not len(points):
        raise DataError(
            f"{label}: no unsaturated positive detection has mag and mag_err; run dia-calibrate "
            "on the new frames"
        )
    rows = group_rows(points, ["mjd", "filter"])[1].tolist()
    errors = compute_total_errors(points, points["mag_err"])
    photometry = {
        str(number): describe_epoch(points, row)
        | {"flux": f"{points['mag'][row]:.3f}", "flux_error": f"{errors[row]:.3f}"}
        for number, row in enumerate(rows[:1] + rows[1:][1 - _MAX_POINTS :])
    }
    first_mjd = curve["mjd"][curve["is_detection"]][0]
    limit_rows = np.flatnonzero(curve["is_limit"] & (curve["mjd"] < first_mjd))
    if len(limit_rows):
        non_detection = describe_epoch(curve, limit_rows[-1])
        non_detection["limiting_flux"] = f"{curve['mag_limit'][limit_rows[-1]]:.2f}"
    elif settings.archive_remarks:
        non_detection = {"archiveid": _OTHER_ID, "archival_remarks": settings.archive_remarks}
    else:
        raise DataError(
            f"{label}: no non-detection precedes the discovery, and the TNS requires one; export a "
            "light curve with an earlier epoch, or describe the template with --archive-remarks"
        )
    discovery = {"discovery_datetime": photometry["0"]["obsdate"]}
    return discovery | {"non_detection": non_detection, "photometry": photometry}
