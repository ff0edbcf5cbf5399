"""The inputs of a series: their identities, the reference and the given positions."""

import json
import uuid
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dia_tools.align.source_list import is_on_frame
from dia_tools.core.errors import DataError, DiaError, DiaWarning, UsageError
from dia_tools.core.frame import Frame
from dia_tools.core.image import Image
from dia_tools.core.table import Table
from dia_tools.io.bands import get_magnitudes, select_magnitude_column
from dia_tools.io.frames import FrameOptions
from dia_tools.io.inputs import is_path, load_frame
from dia_tools.io.scratch import open_scratch_file
from dia_tools.io.streams import open_output
from dia_tools.numerics.robust import compute_median
from dia_tools.photometry.colors import select_colors
from dia_tools.photometry.standards import calibrate, measure_star_fluxes
from dia_tools.photometry.targets import locate_targets
from dia_tools.series import files
from dia_tools.series.options import SeriesOptions
from dia_tools.series.reference import Reference
from dia_tools.series.stacking import MAX_CANDIDATES, stack_best_frames
from dia_tools.stack.files import write_stack

_BRIGHT_STAR_COUNT = 15  # their fluxes need no correction for blending and sky


def identify_input(value: Any) -> str:
    """Return a digest of the file that `value` names, or a unique key if it is in memory."""
    return files.identify_file(str(value)) if is_path(value) else uuid.uuid4().hex[:20]


def identify_frame_options(options: FrameOptions) -> list[object]:
    """Return the values of `options`, with a digest in place of each path."""
    return [identify_input(v) if is_path(v) else v for v in vars(options).values()]


def update_stack(directory: Path, frames: Sequence[Any], options: SeriesOptions) -> Path:
    """Return the path of the stack of the best `frames`, after writing it if it is out of date.

    A stack is current while its members are among `frames`, so more frames do not replace it.
    """
    path, manifest = directory / files.REFERENCE, directory / "epochs" / "reference.json"
    settings = identify_frame_options(options.new)
    with files.hold_lock(directory / "epochs" / ".reference.lock"):
        if path.exists() and not manifest.exists():
            raise UsageError(f"{path}: would be replaced; give it as REF, or move it")
        if any(is_path(frame) and Path(frame).resolve() == path.resolve() for frame in frames):
            raise UsageError(f"{path}: is the stack of this series; do not give it as a frame")
        if path.exists():
            stored = json.loads(manifest.read_text())
            paths = [f for f in frames if is_path(f) and Path(f).name in stored["members"].values()]
            digests = {identify_input(frame) for frame in paths if Path(frame).exists()}
            if stored["settings"] == settings and stored["members"].keys() <= digests:
                return path
        candidates = _select_stack_candidates(frames, options.new)
        readers = [partial(_load_candidate, item, options.new) for item in candidates.values()]
        with open_scratch_file() as store:
            stack = stack_best_frames(readers, store)
        members = [candidates[member.image_id] for member in stack.members]
        names = {identify_input(m): Path(m).name if is_path(m) else "" for m in members}
        path.unlink(missing_ok=True)  # so that a killed run cannot pair it with the new manifest
        with open_output(str(manifest)) as stream:
            stream.write(json.dumps({"settings": settings, "members": names}).encode())
        with open_output(str(path), binary=True) as stream:
            write_stack(stream, stack, "dia-series auto")
    return path


def _select_stack_candidates(frames: Sequence[Any], options: FrameOptions) -> dict[str, Any]:
    """Return evenly spaced, distinct, readable `frames` of the commonest filter, by image_id."""
    indices = np.unique(np.linspace(0, len(frames) - 1, MAX_CANDIDATES).round().astype(int))
    samples: dict[str, tuple[str, str, int]] = {}
    for index in indices:
        with suppress(DataError):
            meta = _load_candidate(frames[index], options).meta
            samples.setdefault(meta.image_id[-8:], (meta.image_id, meta.filter, index))
    bands = Counter(band for _, band, _ in samples.values())
    return {
        image_id: frames[index]
        for image_id, band, index in samples.values()
        if band == bands.most_common(1)[0][0]
    }


def _load_candidate(value: Any, options: FrameOptions) -> Any:
    try:
        with warnings.catch_warnings(action="ignore", category=DiaWarning):
            return load_frame(value, "frame", options)
    except DiaError as error:  # the frame's own row reports it
        raise DataError(str(error)) from None


def calibrate_reference(
    reference: Reference, frame: Frame | Image, standards: Table, column: str | None
) -> Reference:
    """Return `reference` with the zero point and WCS that dia-calibrate gives its `frame`."""
    if isinstance(frame, Image):
        frame = Frame(frame.pixels, frame.meta, frame.mask, frame.sigma)
    column = column or select_magnitude_column(standards, frame.meta.filter)
    calibrated, _, stars = calibrate(
        frame,
        standards,
        get_magnitudes(standards, column),
        default_color=select_colors(standards, column),
    )
    # The fit revises the PSF, but the epochs are scaled to the fluxes of the unrevised one.
    stars = stars.take(np.flatnonzero(stars["is_inlier"] == 1)[:_BRIGHT_STAR_COUNT])
    ratio = measure_star_fluxes(reference.image, stars["x"], stars["y"])[0] / stars["flux"]
    zero_point = calibrated.meta.zero_point + 2.5 * np.log10(compute_median(ratio))
    meta = replace(calibrated.meta, zero_point=zero_point, psf_aperture=frame.meta.psf_aperture)
    return replace(reference, image=replace(reference.image, meta=meta))


def merge_targets(image: Image, tables: Sequence[Table]) -> Table:
    """Return name, x and y on the reference `image` of the positions in `tables`."""
    parts = [Table({"object_name": np.empty(0, object), "x": np.empty(0), "y": np.empty(0)})]
    meta = image.meta
    for table in tables:
        x, y = locate_targets(table, meta).T
        is_numbered = np.array_equal(table["id"], np.arange(1, len(table) + 1).astype(str))
        names = np.full(len(table), "", object) if is_numbered else table["id"]
        parts.append(Table({"object_name": names, "x": x, "y": y}))
    targets = Table.concatenate(parts)
    is_inside = is_on_frame(np.column_stack([targets["x"], targets["y"]]), image.shape)
    if not is_inside.all():
        message = f"{np.sum(~is_inside)} of {len(targets)} positions are outside {meta.name}"
        warnings.warn(f"{message} and get no flux", DiaWarning, stacklevel=1)
    return targets
