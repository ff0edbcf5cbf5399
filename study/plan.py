"""Selection of the sample. Settings files are rewritten only when their content changes."""

import json
import random
from pathlib import Path

import click

from dia_tools.batch.pairs import list_fits_files
from dia_tools.batch.work_directory import get_file_state, write_if_changed
from dia_tools.cli.command import command
from dia_tools.core.errors import InputError, UsageError
from dia_tools.simulate import GRID_SIZE

EXPERIMENT_COUNT = 27  # a grid index modulo this encodes aperture, exposure time and seeing
MIN_EXPERIMENT_PAIRS = 10 * EXPERIMENT_COUNT  # training needs two pairs, a fifth of ten


def sample_grid_indices(count: int) -> list[int]:
    """Return `count` distinct grid indices: experiments in rotation, other parameters at random.

    A smaller sample is a prefix of a larger one.
    """
    points_per_experiment = GRID_SIZE // EXPERIMENT_COUNT
    orders = [
        random.Random(seed).sample(range(points_per_experiment), points_per_experiment)
        for seed in range(EXPERIMENT_COUNT)
    ]
    positions = (divmod(number, EXPERIMENT_COUNT) for number in range(count))
    return [
        experiment + EXPERIMENT_COUNT * orders[experiment][rank] for rank, experiment in positions
    ]


def find_epochs(directory: Path, stack: bool) -> list[list[Path]]:
    """Return the files of each epoch: one file, or with `stack` those of one subdirectory."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    epochs: dict[Path, list[Path]] = {}
    for path in list_fits_files(directory.absolute()):
        epochs.setdefault(path.parent if stack else path, []).append(path)
    if len(epochs) < 2:
        expected = "directories of FITS files, one per epoch" if stack else "FITS files"
        raise InputError(f"{directory}: expected at least two {expected}, found {len(epochs)}")
    return list(epochs.values())


@command("study", examples="make study PAIRS=27 OUT=build/study")
@click.option("--output", type=click.Path(path_type=Path, file_okay=False), required=True)
@click.option("--pairs", type=click.IntRange(0, GRID_SIZE), required=True)
@click.option("--size", type=click.IntRange(128, 8192), required=True)
@click.option("--frames", type=click.Path(path_type=Path))
@click.option("--stack", is_flag=True)
@click.option("--catalog", type=click.Path(path_type=Path, exists=True, dir_okay=False))
@click.option("--realisations", type=click.IntRange(min=1), required=True)
@click.option("--trees", type=click.IntRange(1, 10_000), required=True)
@click.option("--rows", type=click.IntRange(min=100), required=True)
def main(
    output: Path,
    pairs: int,
    size: int,
    frames: Path | None,
    stack: bool,
    catalog: Path | None,
    realisations: int,
    trees: int,
    rows: int,
) -> None:
    """Write the settings of the output directory. Each option is a variable of study/Makefile."""
    if not frames and (stack or catalog or not pairs):
        raise UsageError("STACK, CATALOG and PAIRS=0 require FRAMES")
    if not (output / "settings" / "pairs").exists():
        for path in (*output.glob("*.csv"), *output.glob("figures/figure-*.png")):
            raise UsageError(
                f"{path}: existing file could be overwritten; set OUT to another directory"
            )
    epochs = [list(map(str, files)) for files in find_epochs(frames, stack)] if frames else []
    catalog_path = str(catalog.absolute()) if catalog else ""
    lists = {
        "pairs": sample_grid_indices(pairs),
        "epochs": range(len(epochs)),
        "experiments": range(EXPERIMENT_COUNT if pairs >= MIN_EXPERIMENT_PAIRS else 0),
        "root": [Path(__file__).absolute().parent.parent],
    }
    settings = {
        "simulation": {"size": size},
        "training": {"trees": trees, "rows": rows},
        "frames": {
            "epochs": epochs,
            "catalog": catalog_path,
            "realisations": realisations,
            "states": [
                get_file_state(path) for files in (*epochs, [catalog_path]) for path in files
            ],
        },
    }
    for name, items in lists.items():
        write_if_changed(output / "settings" / name, "".join(f"{item}\n" for item in items))
    for name, values in settings.items():
        write_if_changed(output / "settings" / f"{name}.json", json.dumps(values))
    if not (pairs and frames):
        (output / "scores-real.csv").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
