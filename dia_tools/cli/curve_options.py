"""Options for positions and light curves, which dia-phot, dia-series and dia-inject share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from dia_tools.cli.command import INPUT, combine_options
from dia_tools.core.errors import UsageError

if TYPE_CHECKING:
    from dia_tools.core.table import Table


def add_position_options(grid: str) -> Callable[[Any], Any]:
    """Return a decorator that adds --at, --radec and --catalog; --at is on the image `grid`."""
    return combine_options(
        click.option(
            "--at",
            multiple=True,
            metavar="X,Y",
            help=f"A position on {grid}, 1-based. May be repeated.",
        ),
        click.option(
            "--radec",
            multiple=True,
            metavar="RA,DEC",
            help="A position on the sky, in degrees or sexagesimal. May be repeated.",
        ),
        click.option(
            "--catalog",
            type=INPUT,
            metavar="CSV",
            help="Positions as ra, dec or x, y: a catalog, candidates, or objects.",
        ),
    )


def add_light_curve_options(grid: str) -> Callable[[Any], Any]:
    """Return a decorator that adds the position options, those of the catalog, and --bin."""
    return combine_options(
        add_position_options(grid),
        click.option(
            "--name-column",
            metavar="COLUMN",
            help="The catalog's column of names. Default: name, source_id, object_id or similar.",
        ),
        click.option(
            "--coordinates",
            type=click.Choice(["sky", "pixels"]),
            help="Which of the catalog's positions to use. Default: sky, if there is a WCS.",
        ),
        click.option(
            "--bin",
            "is_binned",
            is_flag=True,
            help="Write the weighted mean of each night and filter instead of each epoch.",
        ),
    )


def read_target_options(
    at: Sequence[str],
    radec: Sequence[str],
    catalog: str | None = None,
    name_column: str | None = None,
    coordinates: str | None = None,
) -> list[Table]:
    """Return a table of positions for each of --at, --radec and --catalog that is given."""
    from dia_tools.io.targets import parse_pixel_targets, parse_sky_targets, read_targets

    if catalog is None and (name_column or coordinates):
        raise UsageError("--name-column and --coordinates need --catalog")
    tables = [parse_pixel_targets(at)] if at else []
    tables += [parse_sky_targets(radec)] if radec else []
    return tables + ([] if catalog is None else [read_targets(catalog, name_column, coordinates)])
