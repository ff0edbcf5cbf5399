"""Registration of the frames of a stack.

The first usable frame defines only the grid and the flux unit. Transforms and flux ratios are
measured against an anchor frame, which is chosen by its star count and not by its index.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from dia_tools.align.register import register
from dia_tools.core.errors import DataError
from dia_tools.core.frame import Frame
from dia_tools.core.image import Image, Pair
from dia_tools.core.threads import THREADS
from dia_tools.photometry.ratio import measure_flux_ratio
from dia_tools.prepare.frame import prepare
from dia_tools.stack.frames import AlignedFrame, Store, measure_coverage, store_frame

_MAX_WORKERS = 2  # each holds one frame in memory
_ANCHOR_QUANTILE = 0.7  # of the star counts; clouds and artifacts produce both extremes
_MAX_ANCHOR_TRIALS = 5
_MIN_ANCHOR_COVERAGE = 0.8  # of the grid; transforms are extrapolated over the remainder


@dataclass(frozen=True)
class _StoredImage:
    load: Callable[[], Image]
    star_count: float


def register_frames(
    readers: Sequence[Callable[[], Frame]], store: Store = np.asarray
) -> Iterator[AlignedFrame | DataError]:
    """Yield the aligned frame of each reader in order, or the error that excludes it.

    Each reader is called once, and all planes are passed to `store`.
    """
    thread_count = THREADS.get()
    worker_count = min(thread_count, _MAX_WORKERS)
    pool = ThreadPoolExecutor(
        worker_count, initializer=THREADS.set, initargs=(thread_count // worker_count,)
    )

    def align_frame(index: int) -> AlignedFrame | DataError:
        if index in results:
            return results[index]
        image = images[index].load()
        for target, target_scale in targets:
            try:
                pair = register(target, image)
                scale = target_scale * measure_flux_ratio(pair.ref, pair.new, pair.sources)
                return store_frame(pair.ref, scale, unit, pair.sources, store)
            except DataError as error:
                last_error = DataError(*error.args)  # the traceback would retain the frame
        return last_error

    try:
        prepared = dict(enumerate(pool.map(lambda read: _prepare_image(read, store), readers)))
        images = {n: item for n, item in prepared.items() if isinstance(item, _StoredImage)}
        results: dict[int, AlignedFrame | DataError] = {
            n: item for n, item in prepared.items() if isinstance(item, DataError)
        }
        targets: list[tuple[Image, float]] = []  # on the grid, with their flux scales
        for grid_index, stored in images.items():
            try:
                unit = stored.load().noise.median
                for index, image, scale in _register_anchor(images, grid_index):
                    results[index] = store_frame(image, scale, unit, image.sources.points, store)
                    targets.append((_freeze_wcs(image), scale))
                break
            except DataError as error:
                results[grid_index] = DataError(*error.args)
        yield from pool.map(align_frame, range(len(readers)))
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_image(read: Callable[[], Frame], store: Store) -> _StoredImage | DataError:
    try:
        image = prepare(read())
    except DataError as error:
        return DataError(*error.args)
    fields = vars(image).copy()
    names = [name for name in ("pixels", "mask", "sigma") if fields[name] is not None]
    planes = {name: store(fields.pop(name)) for name in names}
    return _StoredImage(
        lambda: Image(**fields | {name: plane[:] for name, plane in planes.items()}),
        float(image.sources.star_probability[image.sources.snr > 10].sum()),
    )


def _freeze_wcs(image: Image) -> Image:
    """Return `image` with a WCS that `register` does not replace; the stack inherits it."""
    return replace(image, meta=replace(image.meta, is_wcs_verified=True))


def _register_anchor(
    images: dict[int, _StoredImage], grid_index: int
) -> list[tuple[int, Image, float]]:
    """Return the index, revised image and flux scale of the anchor and of the grid frame.

    The grid frame is the only item if it is the anchor. Raises DataError if it matches no frame.
    """
    grid = images[grid_index].load()
    meta, grid = grid.meta, _freeze_wcs(grid)
    by_count = sorted(images, key=lambda index: images[index].star_count)
    distances = np.abs(np.arange(len(images)) - _ANCHOR_QUANTILE * (len(images) - 1))
    candidates = [by_count[rank] for rank in np.argsort(distances, kind="stable")]
    min_coverage = _MIN_ANCHOR_COVERAGE * measure_coverage(grid).mean()
    pair: Pair | None = None
    message = None
    for index in [index for index in candidates if index != grid_index][:_MAX_ANCHOR_TRIALS]:
        try:
            pair = register(grid, images[index].load())
            scale = measure_flux_ratio(pair.ref, pair.new, pair.sources)
        except DataError as error:
            message = message or f"{meta.name}: matches no other frame: {error}"
            continue
        if candidates.index(grid_index) < candidates.index(index):
            break
        if measure_coverage(pair.ref).mean() >= min_coverage:
            anchor = replace(pair.ref, meta=replace(pair.ref.meta, wcs=meta.wcs))
            return [(index, anchor, scale), (grid_index, replace(pair.new, meta=meta), 1.0)]
    if pair is None and message:
        raise DataError(message)
    return [(grid_index, replace(pair.new if pair else grid, meta=meta), 1.0)]
