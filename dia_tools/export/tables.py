"""Tables for other programs: VOTable and ECSV with units, and DS9 regions."""

import io
import re
from contextlib import suppress

import numpy as np
from astropy import table as astropy_table
from astropy import units

from dia_tools.core.columns import REGISTRY, get_registered_names
from dia_tools.core.columns.column import Column
from dia_tools.core.table import Table
from dia_tools.group.observations import Objects
from dia_tools.group.positions import use_sky_coordinates
from dia_tools.io.astropy_tables import convert_table
from dia_tools.io.tables import get_texts
from dia_tools.report.regions import format_regions

_CONTENT_DESCRIPTORS = {
    "ra": "pos.eq.ra;meta.main",
    "dec": "pos.eq.dec;meta.main",
    "mjd": "time.epoch",
}
_NOT_XML = re.compile("[\0-\b\v\f\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LEADING_ZERO = re.compile(r"0\d")


def format_object_regions(objects: Objects) -> str:
    """Return a DS9 region for the first row of each object, labeled by its rank or its id."""
    rows = objects.table.take(objects.first_rows)
    labels = get_texts(rows, "object_rank") if "object_rank" in rows else objects.get_ids()
    return format_regions(rows, labels, use_sky_coordinates(rows, None))


def format_votable(table: Table) -> str:
    """Return `table` as a VOTable whose positions TOPCAT and Aladin recognize."""
    converted = _convert_columns(table)
    for name, descriptor in _CONTENT_DESCRIPTORS.items():
        if name in converted.colnames:
            converted[name].meta["ucd"] = descriptor
    converted.write(buffer := io.BytesIO(), format="votable")
    return buffer.getvalue().decode()


def format_ecsv(table: Table) -> str:
    """Return `table` as ECSV."""
    _convert_columns(table).write(buffer := io.StringIO(), format="ascii.ecsv")
    return buffer.getvalue()


def _convert_columns(table: Table) -> astropy_table.Table:
    """Return `table` with the registry's types and units, and inferred types for other columns."""
    columns, registered_names = [], get_registered_names(table.columns)
    for name in table.columns:
        definition = REGISTRY[name] if name in registered_names else None
        # In a light curve, id may be a name.
        if definition and definition.format != "s" and name != "id":
            column = convert_table(table.select([name]), None)[name]
            column.format = None  # a VOTable would be rounded to it
            if isinstance(column.unit, units.UnrecognizedUnit):
                column.unit = None
        else:
            texts = [_NOT_XML.sub("\ufffd", text) for text in get_texts(table, name)]
            column = _convert_texts(name, texts, definition)
        columns.append(column)
    return astropy_table.Table(columns)


def _convert_texts(name: str, texts: list[str], definition: Column | None) -> astropy_table.Column:
    """Return `texts` as integers or floats if that loses nothing, else as text."""
    values = np.array(texts, str)
    is_missing, description = values == "", definition and definition.meaning
    is_text = (definition and definition.format == "s") or any(map(_LEADING_ZERO.match, texts))
    if not is_text and not any("_" in text for text in texts):
        is_integer = np.strings.isdigit(np.strings.lstrip(values, "+-"))[~is_missing].all()
        with suppress(ValueError, OverflowError):
            values = np.where(is_missing, "0", values).astype(int if is_integer else float)
    return astropy_table.MaskedColumn(values, name, mask=is_missing, description=description)
