"""The dia-rank command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from dia_tools.cli.command import INPUT, command, output_option

if TYPE_CHECKING:
    from dia_tools.core.table import Table


@command(
    "dia-rank",
    examples="""
    # The objects of a night's fields, as counterparts of a gravitational-wave event
    dia-rank */objects.csv --skymap bayestar.multiorder.fits --hosts glade.csv --veto vsx.csv
    # One frame's candidates, without known asteroids
    dia-rank candidates.csv --veto asteroids.csv | head
    """,
)
@click.argument("tables", nargs=-1, type=INPUT, metavar="[CSV]...")
@click.option("--skymap", type=INPUT, metavar="FITS", help="A flat or multi-order HEALPix map.")
@click.option(
    "--hosts",
    type=INPUT,
    multiple=True,
    metavar="CSV",
    help="Galaxies, with magnitudes and distances or redshifts if known. May be repeated.",
)
@click.option(
    "--veto",
    "vetoes",
    type=INPUT,
    multiple=True,
    metavar="CSV",
    help="Known stars, or asteroids from dia-fetch. May be repeated.",
)
@click.option(
    "--veto-radius",
    type=click.FloatRange(0, 3600, min_open=True),
    default=2.0,
    show_default=True,
    metavar="ARCSEC",
    help="The match radius for --veto.",
)
@click.option(
    "--trigger", metavar="TIME", help="The event's MJD or ISO time, UTC. Default: the sky map's."
)
@click.option(
    "--mag-column",
    metavar="COLUMN",
    help="The hosts' apparent magnitudes. Default: rmag, Bmag, Kmag, mag or similar.",
)
@click.option(
    "--distance-column",
    metavar="COLUMN",
    help="The hosts' luminosity distances in Mpc. Default: dL, distance or similar.",
)
@click.option(
    "--redshift-column",
    metavar="COLUMN",
    help="The hosts' redshifts, used where there is no distance. Default: zcmb, z or similar.",
)
@output_option
def main(
    tables: tuple[str, ...],
    skymap: str | None,
    hosts: tuple[str, ...],
    vetoes: tuple[str, ...],
    veto_radius: float,
    trigger: str | None,
    output: str,
    **host_columns: str | None,
) -> None:
    """Sort objects by their odds of being a gravitational-wave counterpart.

    CSV is dia-series's objects or light curves, or the output of dia-classify, dia-group or
    dia-phot. Every row is written, the best object's first and those of vetoed objects last. The
    appended columns give the rank, the score and each of its reasons: credible level, host,
    distance, absolute magnitude, rate of fading, time since the trigger, and veto.
    """
    from dia_tools.group.observations import collect_objects
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import read_table, write_table
    from dia_tools.rank import files
    from dia_tools.rank.hosts import find_hosts
    from dia_tools.rank.ranking import rank_objects
    from dia_tools.rank.vetoes import match_vetoes

    def read_host_catalogs() -> Iterator[Table]:
        for path in hosts:
            galaxies, description = files.read_galaxies(path, **host_columns)
            click.echo(f"dia-rank: {path}: {len(galaxies)} galaxies; {description}", err=True)
            yield galaxies

    trigger_mjd = None if trigger is None else files.parse_trigger(trigger)
    objects = collect_objects(read_table(tables))
    columns: dict[str, Any] = {}
    if skymap:
        probability_map = files.read_skymap(skymap)
        columns |= probability_map.sample_columns(*objects.compute_positions())
        trigger_mjd = trigger_mjd or probability_map.trigger_mjd
        del probability_map  # a flat map takes as much memory as a large catalog
    if hosts:
        columns |= find_hosts(*objects.compute_positions(), read_host_catalogs())
    if vetoes:
        columns |= match_vetoes(objects, map(files.read_vetoes, vetoes), veto_radius)
    with open_output(output) as stream:
        write_table(stream, rank_objects(objects, columns, trigger_mjd))
