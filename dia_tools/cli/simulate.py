"""dia-simulate"""

from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

import click

from dia_tools.cli.command import OUTPUT, check_replaceable, command, format_history_line
from dia_tools.core.errors import UsageError
from dia_tools.simulate import GRID_SIZE, PRESETS, Config, make_grid_config
from dia_tools.simulate.config import WCS_STATES

EXAMPLES = """
# Simulate a pair and score the pipeline on it
dia-simulate -o sim --seed 1
dia-subtract sim/ref.fits sim/new.fits | dia-detect | dia-score --truth sim/truth.csv
# A rotated, mirrored pair with cosmic rays, a varying PSF and no WCS
dia-simulate -o hard --rotation 35 --flip --wcs absent --cosmic-rays 60 --new-psf-variation 0.3
# One point of the paper's grid for each task of an array
dia-simulate -o "pairs/$SLURM_ARRAY_TASK_ID" --grid-index "$SLURM_ARRAY_TASK_ID"
# Ten nights, five references to stack, and a calibration catalog
dia-simulate -o field --epochs 10 --references 5 --write-stars field/stars.csv
"""


def _add_config_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add an option for each field of Config. The default, None, keeps the preset's value."""
    for parameter in reversed(fields(Config)):
        name = parameter.name.replace("_", "-")
        value_type: Any = (*get_args(parameter.type), parameter.type)[0]
        default_text = "" if parameter.default in (None, 0) else f" Default: {parameter.default}."
        if value_type is bool and parameter.default:
            name, default_text = f"{name}/--no-{name}", " Default: on."
        click.option(
            f"--{name}",
            type=click.Choice(WCS_STATES) if parameter.name == "wcs" else value_type,
            is_flag=value_type is bool,
            default=None,
            metavar={int: "N", float: "X"}.get(value_type),
            help=f"{parameter.metadata['help']}.{default_text}",
        )(function)
    return function


@command("dia-simulate", examples=EXAMPLES)
@click.option("-o", "--output", type=OUTPUT, required=True, metavar="DIR", help="Write into DIR.")
@click.option("--preset", type=click.Choice(list(PRESETS)), help="Start from this instrument.")
@click.option(
    "--grid-index",
    type=click.IntRange(0, GRID_SIZE - 1),
    metavar="N",
    help="Start from this point of the paper's Table 1, which is also the default seed.",
)
@click.option("--aligned", is_flag=True, help="Start from frames on one grid.")
@click.option(
    "--epochs",
    type=click.IntRange(1, 9999),
    default=1,
    metavar="N",
    help="Write N nights as new-01.fits, new-02.fits and so on, with one truth table.",
)
@click.option(
    "--references",
    type=click.IntRange(1, 9999),
    default=1,
    metavar="N",
    help="Write N references as ref-01.fits, ref-02.fits and so on.",
)
@click.option(
    "--write-stars", type=OUTPUT, metavar="CSV", help="Write the first new frame's stars to CSV."
)
@click.option(
    "--write-defects",
    type=OUTPUT,
    metavar="CSV",
    help="Write circular regions that cover the artifacts of each pair to CSV.",
)
@_add_config_options
def main(
    output: str,
    preset: str | None,
    grid_index: int | None,
    aligned: bool,
    epochs: int,
    references: int,
    write_stars: str | None,
    write_defects: str | None,
    **options: Any,
) -> None:
    """Simulate a reference, a new frame and their truth: ref.fits, new.fits and truth.csv in DIR.

    The frames contain stars, galaxies, transients, photon noise and saturation; options add other
    source types, PSF shapes and artifacts. Requires GalSim, from the "simulate" extra. Exits with
    status 3 if the sky saturates a frame.
    """
    if preset and grid_index is not None:
        raise UsageError("--preset and --grid-index are mutually exclusive")
    if output == "-":
        raise UsageError("-o must be a directory: several files cannot go to standard output")
    config = (
        PRESETS.get(preset or "", Config()) if grid_index is None else make_grid_config(grid_index)
    )
    overrides = {name: value for name, value in options.items() if value is not None}
    config = replace(config.remove_misalignment() if aligned else config, **overrides)

    import numpy as np

    from dia_tools.core.table import Table
    from dia_tools.io.simulations import save_frame, save_table
    from dia_tools.simulate import simulate_epochs, simulate_references

    directory, history = Path(output), format_history_line()
    for role, count in ("ref", references), ("new", epochs):
        for index in range(count):
            check_replaceable(directory / _format_file_name(role, index, count))
    truths, defects = [], []
    for epoch, simulation in enumerate(simulate_epochs(config, epochs)):
        if epoch == 0:
            directory.mkdir(parents=True, exist_ok=True)
            if write_stars:
                save_table(write_stars, simulation.stars)
            save_frame(directory / _format_file_name("ref", 0, references), simulation.ref, history)
        save_frame(directory / _format_file_name("new", epoch, epochs), simulation.new, history)
        truths.append(simulation.truth)
        image_ids = np.full(len(simulation.defects), simulation.new.meta.image_id, object)
        defects.append(Table({"image_id": image_ids, **simulation.defects.columns}))
    if references > 1:
        for number, frame in enumerate(simulate_references(config, references, first=1), 1):
            save_frame(directory / _format_file_name("ref", number, references), frame, history)
    if write_defects:
        save_table(write_defects, Table.concatenate(defects))
    save_table(directory / "truth.csv", Table.concatenate(truths))


def _format_file_name(role: str, index: int, count: int) -> str:
    return f"{role}.fits" if count == 1 else f"{role}-{index + 1:0{max(len(str(count)), 2)}}.fits"
