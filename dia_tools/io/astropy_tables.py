"""Conversion of a table to `astropy.table.Table`, with the values that its CSV holds."""

import numpy as np
from astropy import table, units

from dia_tools.core.columns import REGISTRY
from dia_tools.core.table import Table

# The registry's units that astropy spells differently, or that are dimensionless.
_UNITS = {"px": "pix", "px²": "pix2", "1/px²": "pix-2", "σ": None, "": None, "reference's": None}
_BUNITS = {"electrons": "electron", "electrons/s": "electron/s", "counts": "ct", "counts/s": "ct/s"}


def convert_table(source: Table, flux_unit: str | None) -> table.Table:
    """Return `source` with units, 1-based positions and masked missing values.

    `flux_unit` is the new frame's BUNIT; fluxes have no unit if astropy cannot parse it.
    """
    unit_names = _UNITS | {"new frame's": _parse_unit(flux_unit or "")}
    columns = []
    for name, values in source.columns.items():
        definition = REGISTRY[name]
        if definition.format == "s":
            values, is_missing = values.astype(str), values == ""
        else:
            values, is_missing = values + definition.is_position, ~np.isfinite(values)
        if definition.format == "d":
            values = np.rint(np.where(is_missing, 0, values)).astype(int)
        column = table.Column(
            values,
            name,
            unit=unit_names.get(definition.unit, definition.unit),
            format=None if definition.format == "s" else definition.format,
            description=definition.meaning,
        )
        columns.append(table.MaskedColumn(column, mask=is_missing) if is_missing.any() else column)
    return table.Table(columns)


def _parse_unit(text: str) -> units.UnitBase | None:
    for name in (text, _BUNITS.get(text.lower(), text.lower())):
        unit = units.Unit(name, parse_strict="silent")
        if name and not isinstance(unit, units.UnrecognizedUnit):
            return unit
    return None
