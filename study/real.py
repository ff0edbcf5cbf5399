"""Injection and recovery with one real epoch as the new frame (section 3.2 of the paper)."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np

from dia_tools.align.register import align
from dia_tools.cli.command import command
from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError, DiaError
from dia_tools.core.frame import Frame
from dia_tools.core.ids import compute_image_id
from dia_tools.core.image import Image
from dia_tools.core.table import Table
from dia_tools.core.transform import Transform
from dia_tools.io.bands import get_magnitudes, select_magnitude_column
from dia_tools.io.catalogs import read_catalog
from dia_tools.io.frames import read_frame
from dia_tools.photometry.standards import calibrate
from dia_tools.prepare import prepare
from dia_tools.simulate.inject import Injection, inject
from dia_tools.stack import combine_frames, register_frames
from study.files import read_settings, write_tables
from study.routes import ROUTES, run_routes
from study.status import make_status_table

STRIP_COUNT = 8  # per field; each strip is used either to train a model or to test it

Epoch = Sequence[str]  # file paths


def run_epoch(epochs: Sequence[Epoch], index: int, count: int, catalog: str) -> dict[str, Table]:
    """Return the tables of `count` realizations of epoch `index`.

    The reference is the next epoch of the same field, in cyclic order.
    """
    new = _load_epoch(epochs[index], catalog)
    image, other_indices = prepare(new), [*range(index + 1, len(epochs)), *range(index)]
    if (overlap := _find_overlapping_epoch(epochs, other_indices, image)) is None:
        raise DataError("no other frame aligns with it")
    ref = prepare(_load_epoch(epochs[overlap[0]], catalog))
    to_ref = align(ref, image).transform
    # Artifacts recur in every realization, so training and test sets are split by position.
    anchor = _find_overlapping_epoch(epochs, range(index), image)
    field, to_anchor, anchor_width = anchor or (index, np.asarray, image.shape[1])

    parts: dict[str, list[Table]] = {name: [] for name in (*ROUTES, "truth")}
    causes = set()
    for seed in range(count):
        injected, truth = inject(new, Injection(count=15, source="stars", seed=seed))
        ref_points = to_ref(_get_points(truth))
        limits = np.array(ref.shape[::-1]) - 1
        is_covered = np.all((ref_points >= 0) & (ref_points <= limits), axis=1)
        parts["truth"].append(truth.take(is_covered))
        candidates, cause = run_routes(ref, injected)
        causes.add(cause)
        for name, table in candidates.items():
            x_fraction = to_anchor(_get_points(table))[:, 0] / anchor_width
            strip = np.floor(x_fraction * STRIP_COUNT).clip(0, STRIP_COUNT - 1)
            parts[name].append(table.with_columns({"strip": field * STRIP_COUNT + strip}))
    tables = {name: Table.concatenate(group) for name, group in parts.items()}
    cause = "; ".join(sorted(causes - {""}))
    return {**tables, "status": make_status_table("used", cause, frame=epochs[index][0])}


def _get_points(table: Table) -> Array:
    return np.column_stack([table["x"], table["y"]])


def _load_epoch(files: Epoch, catalog: str) -> Frame:
    frame = _stack_files(files) if len(files) > 1 else read_frame(files[0])
    if not catalog:
        return frame
    stars = read_catalog(catalog)
    magnitudes = get_magnitudes(stars, select_magnitude_column(stars, frame.meta.filter))
    return calibrate(frame, stars, magnitudes)[0]


def _stack_files(files: Epoch) -> Frame:
    frames = []
    for aligned in register_frames([partial(read_frame, path) for path in files]):
        if isinstance(aligned, DataError):
            raise aligned
        frames.append(aligned)
    frame = combine_frames(frames).frame
    return replace(
        frame, meta=replace(frame.meta, image_id=compute_image_id("stack", frame.pixels))
    )


def _find_overlapping_epoch(
    epochs: Sequence[Epoch], indices: Sequence[int], image: Image
) -> tuple[int, Transform, int] | None:
    """Return the first of `indices` that aligns, the transform to its pixels and its width."""
    for index in indices:
        with suppress(DiaError):
            frame = read_frame(epochs[index][0])
            return index, align(frame, image).transform, frame.pixels.shape[1]
    return None


@command("study", examples="python -m study.real 0")
@click.argument("index", type=int)
def main(index: int) -> None:
    """Run the realizations of one epoch."""
    settings = read_settings("frames")
    try:
        tables = run_epoch(settings["epochs"], index, settings["realisations"], settings["catalog"])
    except DiaError as error:
        path = settings["epochs"][index][0]
        tables = {"status": make_status_table("useless", str(error), frame=path)}
    write_tables(Path("epochs", str(index)), tables)


if __name__ == "__main__":
    main()
