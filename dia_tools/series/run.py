"""A run of a series: the epochs that have no record yet, in parallel, and then the outputs."""

import multiprocessing
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

from dia_tools import __version__
from dia_tools.core.errors import DiaError, DiaWarning, InputError
from dia_tools.core.threads import THREADS
from dia_tools.io.bundles import write_difference
from dia_tools.io.inputs import is_path, load_frame
from dia_tools.io.streams import open_output
from dia_tools.learn.files import read_model
from dia_tools.learn.model import Model
from dia_tools.prepare import prepare
from dia_tools.series import files, inputs
from dia_tools.series.epoch import Epoch, measure_frame
from dia_tools.series.options import SeriesOptions
from dia_tools.series.outputs import Entry, Progress, write_outputs
from dia_tools.series.reference import Reference
from dia_tools.subtract import METHODS

_MAX_PIXELS_IN_FLIGHT = 2**26  # over all workers: about 4 GB; larger frames use threads instead


def run_series(
    ref: Any,
    frames: Sequence[Any],
    directory: Path,
    options: SeriesOptions,
    shard: tuple[int, int] | None = None,
    show_progress: Progress = lambda items, *_: items,
) -> None:
    """Bring `directory` up to date for `frames` against `ref`, which may be "auto".

    With `shard` (i, n), only every n-th frame from index i gets its record, and no table is
    written. Shards can run concurrently; a run without one waits for them and uses their records.
    """
    model = read_model(options.model)
    tables = [table.name for table in (*options.targets, options.standards) if table is not None]
    files.claim_directory(directory, tables)
    with files.hold_lock(directory / "epochs" / ".lock", is_shared=shard is not None):
        if isinstance(ref, str) and ref == "auto":
            ref = inputs.update_stack(directory, frames, options)
        records = directory / "epochs" / _identify_settings(ref, options, model)
        frame = load_frame(ref, "ref", options.ref)
        reference = calibrated = Reference.from_image(prepare(frame))
        if shard is not None:
            frames = frames[shard[0] :: shard[1]]
        else:  # before the epochs, since these options can be wrong
            if options.standards is not None:
                calibrated = inputs.calibrate_reference(
                    reference, frame, options.standards, options.mag_column
                )
            targets = inputs.merge_targets(calibrated.image, options.targets)
        del frame
        entries = _update_records(
            _Job(reference, frames, directory, records, options, model), show_progress
        )
        if shard is None:
            write_outputs(directory, calibrated, entries, targets, options, show_progress)
            files.remove_other_records(records)


def _identify_settings(ref: Any, options: SeriesOptions, model: Model) -> str:
    """Return a digest of everything but the frame itself that determines a record."""
    return files.compute_digest(
        *(__version__, files.RECORD_VERSION, inputs.identify_input(ref), model.id),
        *(options.method, options.settings, float(options.threshold)),
        *map(inputs.identify_frame_options, (options.ref, options.new)),
    )


@dataclass(frozen=True)
class _Job:
    """The state shared by the workers. They inherit it by fork, with the prepared reference."""

    reference: Reference
    frames: Sequence[Any]
    directory: Path
    records: Path
    options: SeriesOptions
    model: Model

    def find_entry(self, index: int) -> Entry:
        """Return the entry of frame `index`; its epoch is None if it must be measured."""
        frame = self.frames[index]
        name = str(frame) if is_path(frame) else f"frames[{index}]"
        try:
            record = files.Record(self.records / f"{inputs.identify_input(frame)}.npz")
        except InputError as error:
            return Entry(name, files.Record(Path()), Epoch(failure_cause=str(error)))
        epoch = record.read_epoch()
        if epoch is not None and not epoch.failure_cause and self.options.keep_differences:
            is_kept = files.get_difference_path(self.directory, epoch.image_id).exists()
            epoch = epoch if is_kept else None
        return Entry(name, record, epoch)

    def measure_epoch(self, index: int, entry: Entry) -> Epoch:
        """Measure frame `index` and write its record. A failure becomes the epoch's cause."""
        options, epoch, results, difference = self.options, Epoch(), None, None
        subtract = partial(METHODS[options.method], settings=options.settings)
        with warnings.catch_warnings(record=True, action="always", category=DiaWarning) as caught:
            try:
                frame = load_frame(self.frames[index], entry.name, options.new)
                epoch = Epoch.from_frame(frame)
                epoch, results, difference = measure_frame(
                    self.reference, frame, subtract, options.threshold, self.model
                )
            except DiaError as error:
                epoch = replace(epoch, failure_cause=" ".join(str(error).split()))
            except Exception as error:  # may be transient, so it is not recorded
                if os.environ.get("DIA_TRACEBACK"):
                    raise
                return replace(
                    epoch, failure_cause=f"{entry.name}: {type(error).__name__}: {error}"[:300]
                )
        messages = [str(item.message) for item in caught if item.category is DiaWarning]
        epoch = replace(epoch, frame_warning="; ".join(dict.fromkeys(messages)))
        # A difference from earlier settings is replaced even if none is requested now.
        path = files.get_difference_path(self.directory, epoch.image_id)
        if difference is None:
            path.unlink(missing_ok=True)
        elif options.keep_differences or path.exists():
            path.parent.mkdir(exist_ok=True)
            with open_output(str(path), binary=True) as stream:
                write_difference(stream, difference, f"dia-series --method {options.method}")
        entry.record.write_results(epoch, results)
        return epoch


def _update_records(job: _Job, show_progress: Progress) -> list[Entry]:
    """Return the entry of every frame, after measuring those that have no record."""
    entries = list(map(job.find_entry, range(len(job.frames))))
    missing = {index: entry for index, entry in enumerate(entries) if entry.epoch is None}
    if missing:
        epochs = show_progress(_measure_in_parallel(job, missing), "Subtracting", len(missing))
        for index, epoch in zip(missing, epochs, strict=True):
            entries[index] = replace(entries[index], epoch=epoch)
    return entries


def _measure_in_parallel(job: _Job, entries: dict[int, Entry]) -> Iterator[Epoch]:
    """Yield the epochs of `entries` in order. Processes avoid the interpreter lock."""
    max_workers = max(_MAX_PIXELS_IN_FLIGHT // job.reference.image.pixels.size, 1)
    worker_count = min(THREADS.get(), len(entries), max_workers)
    if worker_count == 1:
        yield from starmap(job.measure_epoch, entries.items())
        return
    arguments = job.measure_epoch, THREADS.get() // worker_count
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(worker_count, context, _start_worker, arguments)
    try:
        # The threads of earlier steps have finished their work and hold no lock.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            epochs = pool.map(_run_task, entries, entries.values(), buffersize=8 * worker_count)
        yield from epochs
    except BrokenProcessPool:
        raise DiaError(
            "a worker was killed, perhaps for lack of memory; lower --threads and run again, "
            "which keeps the finished epochs"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


_task: Callable[[int, Entry], Epoch]


def _start_worker(task: Callable[[int, Entry], Epoch], thread_count: int) -> None:
    global _task
    _task = task
    THREADS.set(thread_count)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _run_task(index: int, entry: Entry) -> Epoch:
    return _task(index, entry)


def _exit_with_parent() -> None:
    """End this worker when the run is killed; it would otherwise hold the lock forever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
