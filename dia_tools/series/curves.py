"""Light curves of a series, on the reference's grid and in its units."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.frame import Metadata
from dia_tools.core.table import Table
from dia_tools.detect.photometry import Photometry
from dia_tools.io.keywords import parse_band
from dia_tools.photometry import curves
from dia_tools.photometry.epochs import combine_zero_points
from dia_tools.series import summary
from dia_tools.series.calibration import Correction
from dia_tools.series.epoch import Epoch
from dia_tools.series.flux_maps import FluxMaps
from dia_tools.series.objects import Objects
from dia_tools.series.reference import Reference


@dataclass(frozen=True)
class Season:
    """The reference and the usable epochs in order of time, with their calibration."""

    reference: Reference
    epochs: Sequence[Epoch]
    corrections: Sequence[Correction]
    method: str
    threshold: float
    is_binned: bool
    pointing: tuple[float, float]  # ra and dec of the field, for BJD without a WCS; may be NaN

    def get_column(self, name: str) -> Array:
        """Return the field `name` of every epoch."""
        values = [getattr(epoch, name) for epoch in self.epochs]
        return np.array(values, object if isinstance(values[0], str) else float)

    @cached_property
    def fwhm(self) -> float:
        """The median FWHM of the differences, in the reference's pixels."""
        return float(np.median(self.get_column("fwhm")))

    @cached_property
    def nights(self) -> Array:
        return curves.assign_nights(self.get_column("mjd"))

    @cached_property
    def flux_scales(self) -> Array:
        """Frame units per reference unit."""
        return self.get_column("flux_ratio") * [item.scale for item in self.corrections]

    @cached_property
    def is_reference_band(self) -> Array:
        """Whether each epoch has the reference's filter; by default that is the commonest."""
        bands = [parse_band(epoch.filter).lower() for epoch in self.epochs]
        band = (
            parse_band(self.reference.image.meta.filter).lower()
            or Counter(bands).most_common(1)[0][0]
        )
        return np.isin(bands, [band, ""])

    def compute_zero_points(self, points: Array, indices: Array | int) -> Array:
        """Return zp and zp_err of the reference's units at `points` in the epochs `indices`.

        They are the reference's in its own filter, and otherwise the median of the frames'.
        """
        meta, shape = self.reference.image.meta, self.reference.image.shape
        x, y = np.nan_to_num(points).clip(0, max(shape)).T
        local = meta.evaluate_zero_point(x, y, shape)
        is_local = self.is_reference_band[indices] & (meta.zero_point is not None)
        return np.where(is_local, local, self._frame_zero_points[:, np.atleast_1d(indices)])

    @cached_property
    def _frame_zero_points(self) -> Array:
        filters = self.get_column("filter")
        by_filter = {
            name: combine_zero_points(
                (Metadata(zero_point=e.zero_point, zero_point_error=e.zero_point_error), 1 / scale)
                for e, scale in zip(self.epochs, self.flux_scales, strict=True)
                if e.filter == name
            )
            for name in set(filters)
        }
        return np.transpose([by_filter[name] for name in filters])

    def measure_objects(self, objects: Objects, index: int, maps: FluxMaps) -> Array:
        """Return the samples of the epoch `index` for `build_curves`, a row for each object."""
        points = objects.compute_positions(self.epochs[index].mjd)
        static_flux = np.nan_to_num(objects.table["reference_flux"])
        photometry, reference_error = self.corrections[index].measure_fluxes(
            maps, self.reference, points, static_flux
        )
        return np.column_stack([points, reference_error, *vars(photometry).values()])

    def build_curves(self, objects: Table, samples: Array) -> tuple[Table, Table]:
        """Return the light curves of `objects` by epoch, and as they are written.

        `samples` is (objects, epochs, values). A moving object has rows only along its track.
        """
        object_rows, epoch_rows = np.nonzero(
            np.isfinite(samples[:, :, 0]) | (objects["is_mover"] == 0)[:, None]
        )
        x, y, reference_error, *photometry = samples[object_rows, epoch_rows].T
        points = np.column_stack([x, y])
        ra, dec = self.reference.convert_to_sky(points).T
        zero_point, zero_point_error = self.compute_zero_points(points, epoch_rows)
        table = Table(
            {
                "image_id": self.get_column("image_id")[epoch_rows],
                "id": objects["object_id"][object_rows],
                **{"x": x, "y": y, "ra": ra, "dec": dec},
                **{name: self.get_column(name)[epoch_rows] for name in ("mjd", "filter")},
                **curves.build_flux_columns(Photometry(*photometry), zero_point, self.threshold),
                "ref_id": np.full(len(x), self.reference.image.meta.image_id, object),
                "method": np.full(len(x), self.method, object),
                "zp_err": zero_point_error,
                "flux_err_ref": reference_error,
                "min_snr": np.full(len(x), self.threshold),
                **{name: objects[name][object_rows] for name in ("object_id", "object_name")},
                "total_flux": np.where(
                    self.is_reference_band[epoch_rows],
                    objects["reference_flux"][object_rows],
                    np.nan,
                ),
            }
        )
        by_epoch = self._add_totals(table)
        if not self.is_binned:
            return by_epoch, by_epoch
        # A moving object's positions differ between its epochs, so these stay separate.
        nights = np.where(objects["is_mover"][object_rows], epoch_rows, self.nights[epoch_rows])
        return by_epoch, self._add_totals(curves.bin_curves(table, nights, self.threshold))

    def _add_totals(self, table: Table) -> Table:
        """Add the flux of `table` to its total_flux, and append the magnitudes and bjd_tdb."""
        # The reference's noise enters its flux and the difference with opposite signs.
        total, error = table["total_flux"] + table["flux"], curves.compute_independent_errors(table)
        photometry = Photometry(total, error, error, table["flags"])
        columns = curves.build_flux_columns(photometry, table["zp"], self.threshold)
        ra, dec = (
            np.where(np.isnan(table[name]), default, table[name])
            for name, default in zip(("ra", "dec"), self.pointing, strict=True)
        )
        return table.with_columns(
            {
                **{f"total_{name}": columns[name] for name in ("flux", "mag", "mag_err")},
                "bjd_tdb": curves.compute_bjd(table["mjd"], ra, dec),
            }
        )

    def add_reference_fluxes(self, objects: Table) -> Table:
        """Return `objects` with reference_flux, reference_flux_err and reference_mag."""
        points = np.column_stack([objects["x"], objects["y"]])
        is_moving = objects["is_mover"] > 0
        flux, error = self.reference.measure_fluxes(np.where(is_moving[:, None], np.nan, points))
        flux[is_moving] = 0
        has_zero_point = self.is_reference_band.any()
        zero_point = self.compute_zero_points(points, self.is_reference_band.argmax())[0]
        is_significant = (flux >= self.threshold * error) & has_zero_point
        mag = zero_point - 2.5 * np.log10(np.where(is_significant, flux, np.nan))
        return objects.with_columns(
            {"reference_flux": flux, "reference_flux_err": error, "reference_mag": mag}
        )

    def summarize_objects(self, objects: Table, by_epoch: Table, written: Table) -> Table:
        """Return the rows of objects.csv for `objects` and the results of `build_curves`."""
        count = len(objects)
        columns = {
            name: np.full(count, "", object) if name.endswith("filter") else np.full(count, np.nan)
            for name in summary.COLUMNS
        }
        columns |= {"x": objects["x"].copy(), "y": objects["y"].copy()}
        parts = (split_curves(table, objects["object_id"]) for table in (by_epoch, written))
        for row, (epochs, rows) in enumerate(zip(*parts, strict=True)):
            for name, value in summary.summarize_curve(epochs, rows, self.threshold).items():
                columns[name][row] = value
        points = np.column_stack([columns["x"], columns["y"]])
        columns["ra"], columns["dec"] = self.reference.convert_to_sky(points).T
        columns["pixel_scale"] = np.full(count, self.reference.pixel_scale)
        columns["ref_id"] = np.full(count, self.reference.image.meta.image_id, object)
        return objects.with_columns(columns).select(
            [
                *(
                    "object_id",
                    "object_name",
                    "object_origin",
                    "x",
                    "y",
                    "position_err",
                    "ra",
                    "dec",
                ),
                *("p_real", "is_real", "n_epochs", "coadd_snr", *summary.COLUMNS),
                *("reference_flux", "reference_flux_err", "reference_mag"),
                *("is_mover", "track_speed", "track_angle", "pixel_scale", "ref_id"),
            ]
        )


def split_curves(table: Table, identifiers: Array) -> Iterator[Table]:
    """Yield the rows of `table`, which is sorted by object_id, for each of `identifiers`."""
    starts, stops = (np.searchsorted(table["object_id"], identifiers, s) for s in ("left", "right"))
    for start, stop in zip(starts, stops, strict=True):
        yield table.take(slice(start, stop))
