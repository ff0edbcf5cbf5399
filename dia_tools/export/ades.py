"""Astrometry for the Minor Planet Center in ADES 2022, as pipe-separated values or XML."""

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np

from dia_tools import __version__
from dia_tools.core.errors import DataError, DiaWarning, InputError, UsageError
from dia_tools.core.table import Table
from dia_tools.export.selection import (
    check_text,
    compute_total_errors,
    format_time,
    get_band_code,
)
from dia_tools.group.observations import collect_objects, get_times, is_summary
from dia_tools.group.positions import compute_points
from dia_tools.score.grouping import group_rows, list_group_members

_VERSION = "2022"
_BAND_CODES = {band: band for band in "UBVRIugrizy"}
_MAG_RANGE = -5, 35
_SPEED_FACTOR, _POSITION_TOLERANCE = 2, 10  # of track_speed; arcseconds


@dataclass(frozen=True)
class AdesSettings:
    reporter: str
    observatory: str  # MPC code
    aperture: float  # meters
    astrometric_catalog: str
    name: str
    design: str = "reflector"
    detector: str = "CCD"
    xml: bool = False


def format_ades(table: Table, settings: AdesSettings, bands: Mapping[str, str]) -> str:
    """Return a submission of the tracks in `table`; `bands` maps filter names to ADES bands."""
    reporter = check_text("--reporter", settings.reporter, 100, "|")
    context = {
        "observatory": {"mpcCode": _check_code("--observatory", settings.observatory, r"\w{3,4}")},
        "submitter": {"name": reporter},
        "measurers": {"name": reporter},
        "telescope": {
            "design": check_text("--design", settings.design, 35, "|"),
            "aperture": f"{settings.aperture:.4g}",
            "detector": settings.detector,
        },
        "software": {"objectDetection": f"dia-tools {__version__}"},
    }
    records = [
        record
        for name, track in _list_tracks(table, settings.name)
        for record in _describe_track(name, track, settings, bands)
    ]
    if not records:
        raise DataError(f"{table.name}: no track has positive detections at two epochs")
    return (_format_xml if settings.xml else _format_psv)(context, records)


def _list_tracks(table: Table, name: str) -> Iterator[tuple[str, Table]]:
    """Yield the name and the detections of each track; without track_id, `table` is one track."""
    if "sign" not in table and ("flux" in table or is_summary(table)):
        raise InputError(
            f"{table.name}: its positions are not measured on each frame; give the candidates, "
            "linked by dia-group"
        )
    # The negative member of a pair is the position in the reference, at another time.
    detections = table.take(~(table.get("sign") < 0))
    has_tracks = "track_id" in table
    if has_tracks:
        detections = detections.take(np.isfinite(detections["track_id"]))
    single_count = 0
    for rows in list_group_members(group_rows(detections, ["track_id"])[0]):
        track = detections.take(rows[np.argsort(get_times(detections)[rows], kind="stable")])
        if len(track) < 2:
            single_count += 1
            continue
        hours = 24 * np.diff(track["mjd"])
        steps = np.linalg.norm(np.diff(compute_points(track, True), axis=0), axis=1)
        max_steps = _SPEED_FACTOR * track.get("track_speed")[1:] * hours + _POSITION_TOLERANCE
        if np.any((hours == 0) | (steps > max_steps)):
            raise InputError(
                f"{table.name}: a track has two positions at one time, or exceeds its speed; give "
                "the output of one dia-group run, or the rows of one object"
            )
        suffix = f"{track['track_id'][0]:.0f}" if has_tracks else ""
        yield _check_code("--name with the track_id", name + suffix, r"[-\w]{1,8}"), track
    if single_count:
        warnings.warn(
            f"{single_count} track(s) with one position omitted", DiaWarning, stacklevel=1
        )


def _describe_track(
    name: str, track: Table, settings: AdesSettings, bands: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    """Yield the fields of each detection of `track`, in the order of the schema."""
    observations = collect_objects(track).observations
    errors = compute_total_errors(track, observations["mag_err"])
    catalog = _check_code("--astrometric-catalog", settings.astrometric_catalog, r"[.\w]{1,8}")
    for row, magnitude in enumerate(observations["mag"]):
        record = {
            "trkSub": name,
            "mode": settings.detector[:3],
            "stn": settings.observatory,
            "obsTime": format_time(track["mjd"][row]) + "Z",
            "ra": f"{round(track['ra'][row], 6) % 360:.6f}",
            "dec": f"{track['dec'][row]:+.6f}",
            "astCat": catalog,
            **dict.fromkeys(("mag", "rmsMag", "band"), ""),
        }
        if _MAG_RANGE[0] <= magnitude <= _MAG_RANGE[1]:
            band = get_band_code(observations["filter"][row], bands, _BAND_CODES)
            record["mag"], record["band"] = (
                f"{magnitude:.2f}",
                _check_code("--band", band, r"\w{1,3}"),
            )
            record["rmsMag"] = f"{errors[row]:.3f}" if errors[row] < 10 else ""
        yield record


def _check_code(option: str, text: str, pattern: str) -> str:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise UsageError(f"{option} is {text!r}; ADES requires the pattern {pattern}")
    return text


def _format_psv(context: dict[str, dict[str, str]], records: list[dict[str, str]]) -> str:
    lines = [f"# version={_VERSION}"]
    for block, fields in context.items():
        lines += [f"# {block}", *(f"! {key} {value}" for key, value in fields.items())]
    lines += ["|".join(records[0]), *("|".join(record.values()) for record in records)]
    return "\n".join(lines) + "\n"


def _format_xml(context: dict[str, dict[str, str]], records: list[dict[str, str]]) -> str:
    root = ElementTree.Element("ades", version=_VERSION)
    block = ElementTree.SubElement(root, "obsBlock")
    sections = {"obsContext": context.items(), "obsData": [("optical", r) for r in records]}
    for section_tag, children in sections.items():
        section = ElementTree.SubElement(block, section_tag)
        for tag, fields in children:
            child = ElementTree.SubElement(section, tag)
            for key in filter(fields.get, fields):
                ElementTree.SubElement(child, key).text = fields[key]
    ElementTree.indent(root)
    return ElementTree.tostring(root, "UTF-8", xml_declaration=True).decode() + "\n"
