"""Simulation, calibration and detection for one point of Table 1 (section 3.1 of the paper)."""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from dia_tools.cli.command import command
from dia_tools.core.errors import DataError
from dia_tools.core.table import Table
from dia_tools.photometry.standards import calibrate
from dia_tools.simulate import Config, make_grid_config, simulate_pair
from study.files import read_settings, write_tables
from study.routes import run_routes
from study.status import make_status_table

MAX_SATURATED_FRACTION = 0.1  # of a frame's pixels


def run_pair(config: Config) -> dict[str, Table]:
    """Return the status table and, unless the pair is discarded, the candidates and truth."""
    try:
        simulation = simulate_pair(config)
    except DataError as error:
        return {"status": make_status_table("saturated", str(error))}
    frames = simulation.ref, simulation.new
    fraction = max(np.mean(frame.pixels >= config.saturation) for frame in frames)
    if fraction > MAX_SATURATED_FRACTION:
        cause = f"{fraction:.0%} of a frame's pixels saturate"
        return {"status": make_status_table("saturated", cause)}
    stars = replace(simulation.stars, name="the simulated stars")
    try:
        ref, new = (calibrate(frame, stars, stars["mag"])[0] for frame in frames)
    except DataError as error:
        return {"status": make_status_table("useless", str(error))}
    candidates, causes = run_routes(ref, new)
    zero_point_error = new.meta.zero_point - simulation.new.meta.zero_point
    return {
        **candidates,
        "truth": simulation.truth,
        "status": make_status_table("used", causes, zero_point_error),
    }


@command("study", examples="python -m study.simulated 1234")
@click.argument("indices", type=int, nargs=-1)
def main(indices: tuple[int, ...]) -> None:
    """Run the pair of each grid index."""
    for index in indices:
        config = replace(make_grid_config(index), **read_settings("simulation"))
        write_tables(Path("pairs", str(index)), run_pair(config))


if __name__ == "__main__":
    main()
