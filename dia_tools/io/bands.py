"""Selection of the catalog column that holds the magnitudes for a filter."""

import re

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.io.catalogs import get_catalog_numbers
from dia_tools.io.keywords import parse_band

# In order of preference: Pan-STARRS, VizieR, Gaia, SDSS and others.
_NAME_PATTERNS = (
    *("{}MeanPSFMag", "{}PSFMag", "{}mag", "{}'mag", "{}_mag", "mag_{}", "phot_{}_mean_mag"),
    *("psfMag_{}", "{}_psf", "{}"),
)
_DEFAULT_COLUMNS = ("mag", "magnitude", "phot_g_mean_mag", "Gmag")
_NOT_MAGNITUDES = re.compile(r"^e_|err|std|sig|npt|min|max|image|flag", re.IGNORECASE)


def select_magnitude_column(catalog: Table, filter_name: str) -> str:
    """Return the column for `filter_name`; else `mag`, Gaia's G or the only magnitude column."""
    for band in filter(None, [filter_name, parse_band(filter_name)]):
        if column := _find_band_column(catalog, band):
            return column
    names = [n for n in catalog.columns if "mag" in n.lower() and not _NOT_MAGNITUDES.search(n)]
    defaults = [
        name for name in names if name in _DEFAULT_COLUMNS or name.lower() in _DEFAULT_COLUMNS[:3]
    ]
    if defaults or len(names) == 1:
        return (defaults or names)[0]
    name_list = ", ".join(name[:30] for name in (names or list(catalog.columns))[:8])
    description = f"filter '{filter_name}'" if filter_name else "a frame that names no filter"
    raise InputError(
        f"{catalog.name}: no unique magnitudes for {description}; give --mag-column ({name_list})"
    )


def get_magnitudes(catalog: Table, name: str) -> Array:
    """Return the column or band `name`, with NaN for the sentinel values ±99."""
    column = name if name in catalog else _find_band_column(catalog, name) or name
    values = get_catalog_numbers(catalog, column)
    return np.where(np.abs(values) < 90, values, np.nan)


def _find_band_column(catalog: Table, band: str) -> str | None:
    # The band is case-sensitive (r is not R); the rest of the name is not.
    for pattern in _NAME_PATTERNS:
        prefix, suffix = (f"(?i:{re.escape(part)})" for part in pattern.split("{}"))
        letters = band.swapcase() if pattern.startswith("phot_") else band  # Gaia's g is G
        for name in catalog.columns:
            if re.fullmatch(prefix + re.escape(letters) + suffix, name):
                return name
    return None
