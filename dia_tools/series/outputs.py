"""From the records of the epochs to the tables and the report.

Each step reads one record or one block of objects at a time, so memory does not grow with the
number of epochs.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError, DiaWarning
from dia_tools.core.table import Table
from dia_tools.core.threads import THREADS, parallel_map, split_batches
from dia_tools.detect.photometry import Photometry, compute_magnitudes
from dia_tools.io.pointing import read_pointing
from dia_tools.io.scratch import StoredPlane, open_scratch_file
from dia_tools.io.streams import open_output
from dia_tools.io.tables import write_chunks
from dia_tools.report.files import format_unlabeled_lines
from dia_tools.report.light_curves import build_curve
from dia_tools.report.page import MAX_ROWS, Page, rank_candidates, render_page
from dia_tools.report.stamps import render_image_stamps
from dia_tools.score.grouping import compute_ranks, list_group_members
from dia_tools.series import files
from dia_tools.series.calibration import Correction, fit_error_factors, fit_flux_scales
from dia_tools.series.coadd import Peak, compute_coadd_terms, find_coadd_peaks
from dia_tools.series.curves import Season, split_curves
from dia_tools.series.epoch import Epoch
from dia_tools.series.flux_maps import FluxMaps
from dia_tools.series.objects import Objects, build_objects
from dia_tools.series.options import SeriesOptions
from dia_tools.series.reference import Reference
from dia_tools.series.summary import is_in_reference

type Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]

_CALIBRATION_EPOCHS = 200  # that are calibrated together
_MAX_LOADED_EPOCHS = 4
_BLOCK_ROWS = 10_000  # light-curve rows in memory


@dataclass(frozen=True)
class Entry:
    """One frame of a run. `epoch` is None until it has been measured or has failed."""

    name: str
    record: files.Record
    epoch: Any


def write_outputs(
    directory: Path,
    reference: Reference,
    entries: Sequence[Entry],
    targets: Table,
    options: SeriesOptions,
    show_progress: Progress,
) -> None:
    """Write the tables and the report. Raises DataError if every frame has failed."""
    for name in (*files.TABLES, files.REPORT):  # a killed run must not leave a mixture of two runs
        (directory / name).unlink(missing_ok=True)
    entries = _sort_entries(entries)
    usable = [entry for entry in entries if not entry.epoch.failure_cause]
    if not usable:
        _write_table(directory / "epochs.csv", [_build_epoch_table(entries, None)])
        raise DataError(
            f"every frame failed (see epochs.csv); first: {entries[0].epoch.failure_cause}"
        )
    epochs, records = [entry.epoch for entry in usable], [entry.record for entry in usable]
    corrections = _calibrate_epochs(reference, epochs, records)
    pointing = read_pointing(reference.image.meta.header) or (np.nan, np.nan)
    season = Season(
        reference,
        epochs,
        corrections,
        options.method,
        options.threshold,
        options.is_binned,
        pointing,
    )
    detections = Table.concatenate([_read_detections(season, *item) for item in enumerate(records)])
    peaks = _search_coadds(season, records, show_progress)
    objects = build_objects(reference, detections, peaks, targets, options.stars, season.fwhm)
    objects = replace(objects, table=season.add_reference_fluxes(objects.table))
    candidates = (_read_candidates(season, objects, *item) for item in enumerate(records))
    _write_table(directory / "candidates.csv", candidates)
    epoch_table = _build_epoch_table(entries, season)
    _write_table(directory / "epochs.csv", [epoch_table])
    with open_scratch_file() as store:
        samples = _apply_to_maps(
            partial(season.measure_objects, objects), records, range(len(records))
        )
        stored = list(map(store, show_progress(samples, "Measuring", len(records))))
        blocks = _Blocks(season, objects.table, stored)
        summary = _write_curves(directory, blocks, show_progress)
        page = _build_page(blocks, summary, records, epoch_table)
    with open_output(str(directory / files.REPORT)) as stream:
        stream.write(render_page(page).encode())
    _warn_about_epochs(season, entries)


def _write_table(path: Path, chunks: Iterable[Table]) -> None:
    with open_output(str(path)) as stream:
        write_chunks(stream, chunks)


def _sort_entries(entries: Sequence[Entry]) -> list[Entry]:
    """Return `entries` in order of time, with a cause for each repetition of an exposure."""
    names: dict[tuple[str, float], str] = {}
    checked = []
    for entry in entries:
        key = entry.epoch.image_id[-8:], entry.epoch.sky_error
        if not entry.epoch.failure_cause and key in names:
            cause = f"{entry.name}: the same exposure as {names[key]}"
            entry = replace(entry, epoch=replace(entry.epoch, failure_cause=cause))
        names.setdefault(key, entry.name)
        checked.append(entry)
    return [checked[n] for n in np.argsort([entry.epoch.mjd for entry in checked], kind="stable")]


def _calibrate_epochs(
    reference: Reference, epochs: Sequence[Epoch], records: Sequence[files.Record]
) -> list[Correction]:
    """Return the correction of each epoch, fitted within interleaved blocks of its filter."""
    corrections: dict[int, Correction] = {}
    classes, shape = reference.get_classes(reference.controls), reference.image.shape
    stars = reference.sources[reference.scale_stars]
    for rows in list_group_members(compute_ranks(np.array([e.filter for e in epochs], object))):
        block_count = -(-len(rows) // _CALIBRATION_EPOCHS)
        for block in (rows[start::block_count] for start in range(block_count)):
            members = [records[index].read_members("star_ratios", "controls") for index in block]
            ratios, controls = (np.stack(part, axis=1) for part in zip(*members, strict=True))
            scales = fit_flux_scales(ratios, stars, shape)
            factors, reference_factors = fit_error_factors(controls, classes)
            for index, meshes, factor in zip(block, scales, factors, strict=True):
                errors = epochs[index].sky_error, epochs[index].ref_error
                corrections[index] = Correction(*meshes, factor, reference_factors, *errors)
    return [corrections[index] for index in range(len(epochs))]


def _apply_to_maps(
    function: Callable[[int, FluxMaps], Array],
    records: Sequence[files.Record],
    indices: Iterable[int],
) -> Iterator[Array]:
    """Yield `function` of each index and its record's maps, computing a few at a time."""
    for batch in batched(indices, min(THREADS.get(), _MAX_LOADED_EPOCHS), strict=False):
        yield from parallel_map(lambda index: function(index, records[index].read_maps()), batch)


def _search_coadds(
    season: Season, records: Sequence[files.Record], show_progress: Progress
) -> Iterator[Peak]:
    """Yield the peaks of the co-adds of each filter."""

    def compute_terms(index: int, maps: FluxMaps) -> Array:
        return compute_coadd_terms(season.reference, maps, season.corrections[index])

    for rows in list_group_members(compute_ranks(season.get_column("filter"))):
        terms = iter(
            show_progress(_apply_to_maps(compute_terms, records, rows), "Co-adding", len(rows))
        )
        counts = np.unique(season.nights[rows], return_counts=True)[1]
        nights = (islice(terms, count) for count in counts)
        yield from find_coadd_peaks(season.reference, nights, season.fwhm, season.threshold)


def _read_detections(season: Season, index: int, record: files.Record) -> Table:
    """Return the candidates of the epoch `index` that reach the threshold with its true errors."""
    table, epoch = record.read_candidates(), season.epochs[index]
    points = np.column_stack([table["ref_x"], table["ref_y"]])
    inflation = season.corrections[index].error_scales[season.reference.get_classes(points)]
    rows = np.flatnonzero(np.abs(table["snr"]) >= season.threshold * inflation)
    table = table.take(rows)
    return table.select(["p_real", "is_real"]).with_columns(
        {
            **{"x": table["ref_x"], "y": table["ref_y"], "snr": table["snr"] / inflation[rows]},
            "flux": table["flux"] / season.flux_scales[index],
            "mjd": np.full(len(rows), epoch.mjd),
            "fwhm": np.full(len(rows), epoch.fwhm),
            "epoch": np.full(len(rows), index),
            "row": rows,
            "has_stamps": np.isin(rows, np.array(list(record.read_members("stamps")[0]), int)),
        }
    )


def _read_candidates(season: Season, objects: Objects, index: int, record: files.Record) -> Table:
    """Return the rows of candidates.csv of the epoch `index`, with the series' calibration."""
    table, epoch = record.read_candidates(), season.epochs[index]
    points = np.column_stack([table["ref_x"], table["ref_y"]])
    columns = {"object_id": objects.identify_points(points, epoch.mjd)}
    if season.reference.image.meta.wcs is not None:
        columns["ra"], columns["dec"] = season.reference.convert_to_sky(points).T
    zero_point, columns["zp_err"] = season.compute_zero_points(points, index)
    zero_point = zero_point + 2.5 * np.log10(season.flux_scales[index])
    sky_error = 10 ** (0.4 * (table["zp"] - table["mag_limit"])) / 5
    sky_error = np.nan_to_num(sky_error, nan=epoch.sky_error * epoch.flux_ratio)
    photometry = Photometry(table["flux"], table["flux_err"], sky_error, table["flags"])
    columns |= compute_magnitudes(photometry, zero_point)
    return table.with_columns(columns)


def _build_epoch_table(entries: Sequence[Entry], season: Season | None) -> Table:
    """Return the rows of epochs.csv; `season` holds the entries that have no cause."""
    columns = {"frame_file": np.array([entry.name for entry in entries], object)}
    for name, default in vars(Epoch()).items():
        columns[name] = np.array(
            [getattr(e.epoch, name) for e in entries], object if default == "" else float
        )
    names = "flux_limit", "mag_limit", "zp", "flux_scale", "flux_scale_err", "error_scale"
    values = np.full((len(names), len(entries)), np.nan)
    if season is not None:
        scale, relative_error, inflation = np.transpose(
            [(c.scale, np.median(c.relative_errors), c.error_scales[0]) for c in season.corrections]
        )
        limit = 5 * season.get_column("sky_error") * inflation / scale
        center = np.array([season.reference.image.shape[::-1]]) / 2
        zero_point = season.compute_zero_points(center, np.arange(len(limit)))[0]
        values[:, columns["failure_cause"] == ""] = (
            *(limit, zero_point - 2.5 * np.log10(limit), zero_point),
            *(season.flux_scales, relative_error, inflation),
        )
    return Table(columns | dict(zip(names, values, strict=True))).select(
        [
            *("frame_file", "image_id", "mjd", "filter", "exposure", "seeing_fwhm", *names),
            *("covered_fraction", "footprint", "n_candidates", "frame_warning", "failure_cause"),
        ]
    )


@dataclass(frozen=True)
class _Blocks:
    """The light curves in blocks of objects, from `samples` that are stored by epoch."""

    season: Season
    objects: Table
    samples: Sequence[StoredPlane]

    @property
    def slices(self) -> list[slice]:
        return split_batches(len(self.objects), max(_BLOCK_ROWS // len(self.samples), 1))

    def build_curves(self, rows: slice) -> tuple[Table, Table]:
        """Return `Season.build_curves` of the objects `rows`."""
        samples = np.stack([plane[rows] for plane in self.samples], axis=1)
        return self.season.build_curves(self.objects.take(rows), samples)


def _write_curves(directory: Path, blocks: _Blocks, show_progress: Progress) -> Table:
    """Write lightcurves.csv and objects.csv, and return the rows of the latter."""
    summaries: list[Table] = []
    offset_ids: list[float] = []

    def summarize_blocks() -> Iterator[Table]:
        for rows in show_progress(blocks.slices, "Summarizing", len(blocks.slices)):
            curves, objects = blocks.build_curves(rows), blocks.objects.take(rows)
            summaries.append(blocks.season.summarize_objects(objects, *curves))
            targets = objects["object_id"][objects["object_origin"] == "target"]
            for target, curve in zip(targets, split_curves(curves[1], targets), strict=True):
                if is_in_reference(curve, blocks.season.threshold):
                    offset_ids.append(target)
            yield curves[1]

    _write_table(directory / "lightcurves.csv", summarize_blocks())
    _write_table(directory / "objects.csv", summaries)
    if offset_ids:
        message = (
            f"the reference contains {len(offset_ids)} of the given sources (first: id "
            f"{offset_ids[0]:.0f}), so flux and mag are only their change; use total_mag, or a "
            "reference without them"
        )
        warnings.warn(message, DiaWarning, stacklevel=1)
    return Table.concatenate(summaries)


def _build_page(
    blocks: _Blocks, summary: Table, records: Sequence[files.Record], epochs: Table
) -> Page:
    """Return the report on the best objects of `summary`."""
    displayed = rank_candidates(summary)[:MAX_ROWS]
    ranks = np.full(len(summary), -1)
    ranks[displayed] = np.arange(len(displayed))
    curves: list[Any] = [None] * len(displayed)
    for rows in blocks.slices:
        if (is_displayed := ranks[rows] >= 0).any():
            parts = split_curves(
                blocks.build_curves(rows)[1], summary["object_id"][rows][is_displayed]
            )
            for rank, part in zip(ranks[rows][is_displayed], parts, strict=True):
                curves[rank] = build_curve(part, "", rank)
    table, objects = summary.take(displayed), blocks.objects.take(displayed)
    header, *lines = format_unlabeled_lines(table)
    return Page(
        table.with_columns({"curve": np.arange(len(table))}),
        len(summary),
        header,
        [[line] for line in lines],
        _collect_stamps(blocks.season.reference, objects, records),
        epochs,
        curves,
        f"Objects against {blocks.season.reference.image.meta.image_id}",
    )


def _collect_stamps(
    reference: Reference, objects: Table, records: Sequence[files.Record]
) -> list[Any]:
    """Return the stamps of each object's best detection, or else of the reference and co-add."""
    stamps: list[Any] = [None] * len(objects)
    for index in np.unique(objects["stamp_epoch"]):
        rows: Array = np.flatnonzero(objects["stamp_epoch"] == index)
        if index >= 0:
            (stored,) = records[index].read_members("stamps")
            images = [stored[str(row)] for row in objects["stamp_row"][rows]]
        else:
            cutouts = render_image_stamps(reference.image, objects["x"][rows], objects["y"][rows])
            pairs = zip(cutouts, objects["coadd_stamp"][rows], strict=True)
            images = [["", cutout, "", coadd] for cutout, coadd in pairs]
        for row, urls in zip(rows, images, strict=True):
            stamps[row] = urls
    return stamps


def _warn_about_epochs(season: Season, entries: Sequence[Entry]) -> None:
    mjd = season.get_column("mjd")
    times = mjd[np.isfinite(mjd)]
    counts = {
        "failed; epochs.csv has each cause": len(entries) - len(mjd),
        "have a warning in epochs.csv": np.sum(season.get_column("frame_warning") != ""),
        "have no time in their header": len(mjd) - len(times),
        "repeat the time of another": len(times) - len(np.unique(times)),
        "are in another filter than the reference, so their fluxes include colors and they have "
        "no total magnitudes; run each filter separately": np.sum(~season.is_reference_band),
    }
    for message, count in counts.items():
        if count:
            warnings.warn(f"{count} of {len(entries)} frames {message}", DiaWarning, stacklevel=1)
