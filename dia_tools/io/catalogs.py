"""Local catalogs of stars or galaxies, as exported by Gaia, Pan-STARRS, VizieR and others."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table, normalize_column_name
from dia_tools.io import tables
from dia_tools.io.delimited.cells import parse_angle
from dia_tools.io.delimited.header import strip_annotation
from dia_tools.io.delimited.records import MISSING_SENTINEL
from dia_tools.io.streams import open_input
from dia_tools.io.tables import get_texts, read_table

__all__ = ["get_catalog_numbers", "get_source_names", "get_texts", "read_catalog"]

# In order of preference: VizieR's computed _RAJ2000 comes after the catalog's own position.
_SKY_COLUMNS = (
    *(("ra", "dec"), ("ra_icrs", "de_icrs"), ("raj2000", "dej2000"), ("raj2000", "decj2000")),
    *(("_raj2000", "_dej2000"), ("_ra.icrs", "_de.icrs"), ("ramean", "decmean")),
    *(("rastack", "decstack"), ("radeg", "dedeg"), ("ra_deg", "dec_deg")),
    *(("ra_j2000", "dec_j2000"), ("alpha_j2000", "delta_j2000")),
    *(("alphawin_j2000", "deltawin_j2000"), ("_ra", "_de"), ("ra", "de"), ("ra", "decl")),
)
_PIXEL_COLUMNS = (("x", "y"), ("x_image", "y_image"), ("xwin_image", "ywin_image"))
_NAME_COLUMNS = (
    *("name", "main_id", "objname", "object_name", "designation", "source_id", "source"),
    *("objid", "object_id", "id", "glade+", "glade_", "pgc", "number"),
)
# astropy's format: the file names that have it
_TYPED_FORMATS = {
    "fits": r"\.(fits?|fts)(\.gz)?$",
    "votable": r"\.(vot|votable|xml)$",
    "ascii.ecsv": r"\.ecsv$",
}


def read_catalog(path: str) -> Table:
    """Return the catalog at `path` with `ra`, `dec` (degrees), `x`, `y` (0-based) or both pairs.

    The suffix of `path` selects FITS, VOTable or ECSV; any other file is delimited text. Missing
    positions are NaN.
    """
    for table_format, pattern in _TYPED_FORMATS.items():
        if re.search(pattern, path, re.IGNORECASE):
            return convert_catalog(_read_typed_table(path, table_format), path)
    table = read_table(path, {name for pair in _SKY_COLUMNS + _PIXEL_COLUMNS for name in pair})
    positions = _find_position_columns(table).items()
    return table.with_columns(
        {meaning: get_catalog_numbers(table, name, meaning) for meaning, name in positions}
    )


def convert_catalog(source: Any, name: str) -> Table:
    """Return the astropy table `source` as `read_catalog` does, with lengths converted to Mpc."""
    scalar_columns = (column for column in source.itercols() if column.ndim == 1)
    table = Table({column.name: _convert_column(column) for column in scalar_columns}, name)
    positions = {}
    for meaning, key in _find_position_columns(table).items():
        try:
            positions[meaning] = _convert_position(table[key], source[key].unit, meaning)
        except ValueError as error:
            raise InputError(f"{name}: invalid position in column '{key}': {error}") from None
    return table.with_columns(positions)


def find_column(catalog: Table, names: tuple[str, ...]) -> str | None:
    """Return the column of `catalog` that has the first of the normalized `names`, or None."""
    original_names = _map_column_names(catalog)
    return next((original_names[name] for name in names if name in original_names), None)


def get_catalog_numbers(catalog: Table, name: str, meaning: str = "") -> Array:
    """Return column `name` as float64, with NaN where it is empty or -999."""
    values = tables.get_numbers(catalog, name, meaning)
    return np.where(values == MISSING_SENTINEL, np.nan, values)


def get_source_names(catalog: Table, column: str | None = None) -> Array:
    """Return each source's name from `column` or a standard name column, else its row number."""
    column = column or find_column(catalog, _NAME_COLUMNS)
    names = get_texts(catalog, column) if column else np.full(len(catalog), "", object)
    return np.array([name.strip() or str(row + 1) for row, name in enumerate(names)], object)


def _map_column_names(table: Table) -> dict[str, str]:
    """Return the original names by normalized name, with and without a trailing annotation."""
    names = {normalize_column_name(name): name for name in reversed(list(table.columns))}
    return {strip_annotation(key): name for key, name in names.items()} | names


def _find_position_columns(table: Table) -> dict[str, str]:
    """Return the column names of `table` for ra and dec, for x and y, or for all four."""
    original_names = _map_column_names(table)
    columns: dict[str, str] = {}
    for meanings, pairs in ((("ra", "dec"), _SKY_COLUMNS), (("x", "y"), _PIXEL_COLUMNS)):
        if pair := next((pair for pair in pairs if original_names.keys() >= set(pair)), None):
            columns.update(zip(meanings, (original_names[name] for name in pair), strict=True))
    if not columns:
        name_list = ", ".join(name[:30] for name in list(table.columns)[:6])
        raise InputError(
            f"{table.name}: no positions among its columns ({name_list}); name them ra, dec or x, y"
        )
    return columns


def _read_typed_table(path: str, table_format: str) -> Any:
    """Return the only table of the file `path` as an astropy table."""
    from astropy.table import Table as AstropyTable

    with open_input(path), warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "hdu= was not specified|File may have been truncated")
        options = {"use_names_over_ids": True} if table_format == "votable" else {}
        try:
            return AstropyTable.read(Path(path), format=table_format, **options)
        except MemoryError:
            raise
        except Exception as error:  # astropy raises many exception types for damaged files
            raise InputError(
                f"{path}: not a complete {table_format} file with one table ({str(error)[:150]})"
            ) from None


def _convert_column(column: Any) -> Array:
    """Return an astropy `column` as floats with NaN, or as text with "", where it is masked."""
    values, is_masked = np.asarray(column), np.ma.getmaskarray(column)
    is_length = column.unit is not None and column.unit.is_equivalent("Mpc")
    # A float64 would round a 19-digit identifier.
    if values.dtype.kind == "f" or (values.dtype.kind in "iu" and is_length):
        scale = column.unit.to("Mpc") if is_length else 1
        return np.where(is_masked | np.isinf(values), np.nan, values.astype(float) * scale)
    if values.dtype.kind in "iu" and not is_masked.any():
        return values
    if values.dtype.kind == "S":
        values = np.strings.decode(values, errors="replace")
    return np.where(is_masked, "", np.strings.strip(values.astype(str))).astype(object)


def _convert_position(values: Array, unit: Any, meaning: str) -> Array:
    """Return `values` in degrees for the `meaning` ra or dec, else in 0-based pixels."""
    if values.dtype == object:
        values = np.array([parse_angle(text, hours=meaning == "ra") for text in values], float)
    elif unit is not None and unit.is_equivalent("deg"):
        values = values * unit.to("deg")
    elif meaning == "ra" and str(unit) == "h":
        values = values * 15
    values = np.where(values == MISSING_SENTINEL, np.nan, values)
    limit = {"ra": 360, "dec": 90}.get(meaning, np.inf)
    if np.any(np.abs(values) > limit):
        raise ValueError(f"a value exceeds {limit} degrees")
    return values - (meaning in ("x", "y"))
