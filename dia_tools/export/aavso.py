"""Light curves in the AAVSO Extended File Format, version 1.2."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

import erfa
import numpy as np

from dia_tools import __version__
from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError, DiaWarning, InputError, UsageError
from dia_tools.core.table import Table
from dia_tools.export.selection import (
    check_text,
    compute_total_errors,
    get_band_code,
)
from dia_tools.group.observations import DETECTION_SNR, Objects, get_times, is_summary

_BAND_CODES = {band: band for band in "UBVRI"} | {band: f"S{band.upper()}" for band in "ugriz"}
_FIELDS = "NAME,DATE,MAG,MERR,FILT,TRANS,MTYPE,CNAME,CMAG,KNAME,KMAG,AMASS,GROUP,CHART,NOTES"


@dataclass(frozen=True)
class AavsoSettings:
    observer_code: str
    name: str
    chart: str
    # filter: the star's magnitude in the template, or infinity if it is absent
    template_mag: Mapping[str, float] = field(default_factory=dict)


def format_aavso(objects: Objects, settings: AavsoSettings, bands: Mapping[str, str]) -> str:
    """Return the report of one object's light curve; `bands` maps filter names to AAVSO codes."""
    table = objects.table
    if len(objects) != 1 or is_summary(table) or objects.find_moving().any():
        raise InputError(
            f"{table.name}: not the light curve of one fixed star; give the output of dia-phot or "
            "lightcurves.csv, and select the star with --id"
        )
    name, chart = (
        _check_field("--name", settings.name, 30),
        _check_field("--chart", settings.chart, 20),
    )
    lines = [
        "#TYPE=Extended",
        f"#OBSCODE={_check_field('--observer-code', settings.observer_code, 5)}",
        f"#SOFTWARE=dia-tools {__version__}",
        *("#DELIM=,", "#DATE=JD", "#OBSTYPE=CCD", f"#{_FIELDS}"),
    ]
    magnitude, error = _compute_total_magnitudes(table, settings.template_mag)
    error, limit = compute_total_errors(table, error), table.get("mag_limit")
    is_valid = ~(table.get("flags") > 0) & np.isfinite(table["flux"] + np.fmin(magnitude, limit))
    if not is_valid.any():
        raise DataError(f"{table.name}: no unflagged epoch has a magnitude or a limit")
    if not is_valid.all():
        message = f"{np.sum(~is_valid)} flagged or uncalibrated epoch(s) omitted"
        warnings.warn(message, DiaWarning, stacklevel=1)
    for row, mjd in zip(np.flatnonzero(is_valid), get_times(table.take(is_valid)), strict=True):
        measurement = f"{magnitude[row]:.3f},{error[row]:.3f}"
        if np.isnan(magnitude[row]):
            measurement = f"<{limit[row]:.2f},na"
        band = _check_field("--band", get_band_code(table["filter"][row], bands, _BAND_CODES), 5)
        lines.append(
            f"{name},{mjd + erfa.DJM0:.5f},{measurement},{band},NO,STD,ENSEMBLE,na,na,na,na,"
            f"na,{chart},Difference imaging"
        )
    return "\n".join(lines) + "\n"


def _compute_total_magnitudes(
    table: Table, template_mag: Mapping[str, float]
) -> tuple[Array, Array]:
    """Return the magnitude of the template's flux plus the difference, and its error.

    The magnitude is NaN below the detection threshold.
    """
    if not template_mag and "total_mag" in table:
        return table["total_mag"], table["total_mag_err"]
    if missing := set(table["filter"]) - set(template_mag):
        raise UsageError(
            f"{table.name}: its fluxes are differences, but the AAVSO takes the star's total; give "
            f"--template-mag '{min(missing)}=MAG', where MAG is none if the template lacks it"
        )
    zero_point, flux_error = table["zp"], table["flux_err"]
    template_magnitudes = np.array([template_mag[name] for name in table["filter"]])
    flux = table["flux"] + 10 ** (0.4 * (zero_point - template_magnitudes))
    if np.any((flux < -DETECTION_SNR * flux_error) & ~(table.get("flags") > 0)):
        raise DataError(f"{table.name}: a total flux is negative; --template-mag is too faint")
    flux = np.where(flux >= DETECTION_SNR * flux_error, flux, np.nan)
    return zero_point - 2.5 * np.log10(flux), 2.5 / np.log(10) * flux_error / flux


def _check_field(option: str, text: str, max_length: int) -> str:
    if not text.isascii():
        raise UsageError(f"{option} is {text!r}; the format takes only ASCII")
    return check_text(option, text, max_length, ",#")
