"""Selection of the catalog color for a color term."""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.io.bands import get_magnitudes
from dia_tools.io.catalogs import find_column

# band: the pairs of bands whose difference is its color, in order of preference
_COLOR_BANDS = {
    "u": ("u g",),
    "g": ("g r", "g i", "bp rp"),  # Gaia's G is phot_g_mean_mag
    "r": ("g r", "r i"),
    "i": ("r i", "g i", "i z"),
    "z": ("i z", "r z"),
    "y": ("z y",),
    "U": ("U B",),
    "B": ("B V",),
    "V": ("B V", "V R", "V I"),
    "R": ("V R", "R I"),
    "I": ("V I", "R I"),
    "G": ("BP RP",),
}
_COLOR_COLUMNS = "color", "colour", "bp_rp", "b_v", "g_r", "g_i"
_COLOR_RANGE = -2, 8  # mag; a value outside it comes from a sentinel, such as a magnitude of 0


def select_colors(catalog: Table, band_column: str) -> Array | None:
    """Return the difference of the bands next to `band_column`, else a color column, else None.

    The columns of those bands are named like `band_column`: rmag gives gmag - rmag. The user has
    not named them, so text in them gives None instead of an error.
    """
    try:
        colors = _read_colors(catalog, band_column)
    except InputError:
        return None
    if colors is None:
        return None
    return np.where((colors > _COLOR_RANGE[0]) & (colors < _COLOR_RANGE[1]), colors, np.nan)


def _read_colors(catalog: Table, band_column: str) -> Array | None:
    names = set(catalog.columns)
    for index, letter in enumerate(band_column):
        for pair in _COLOR_BANDS.get(letter, ()):
            blue, red = (band_column[:index] + b + band_column[index + 1 :] for b in pair.split())
            if names >= {blue, red}:
                return get_magnitudes(catalog, blue) - get_magnitudes(catalog, red)
    column = find_column(catalog, _COLOR_COLUMNS)
    return get_magnitudes(catalog, column) if column else None
