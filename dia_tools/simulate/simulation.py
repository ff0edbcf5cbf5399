"""Complete simulations: a reference, new frames and their truth tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.frame import Frame, Metadata
from dia_tools.core.ids import compute_image_id
from dia_tools.core.table import Table
from dia_tools.simulate.camera import expose_field
from dia_tools.simulate.config import Config
from dia_tools.simulate.exposure import Exposure, plan_exposure
from dia_tools.simulate.field import Field, draw_field
from dia_tools.simulate.truth import ARTIFACT_KINDS, is_near_regions, make_truth_table


@dataclass(frozen=True)
class Simulation:
    """A pair of frames and its truth. Table x and y are 0-based, on the new frame's grid."""

    config: Config
    ref: Frame
    new: Frame
    truth: Table
    stars: Table  # x, y, ra, dec, mag, flux (new frame's counts), for stars on the new frame
    galaxies: Table  # as `stars`, plus redshift, radius (arcsec), bulge_share, axis_ratio, angle
    defects: Table  # circular artifact regions of both frames: x, y, radius, kind, frame
    ref_exposure: Exposure
    new_exposure: Exposure

    def new_to_ref(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Return the true reference positions of new-frame pixels, independent of the WCS."""
        return self.new_exposure.pointing.to_frame(self.ref_exposure.pointing, x, y)

    def ref_to_new(self, x: Array, y: Array) -> tuple[Array, Array]:
        return self.ref_exposure.pointing.to_frame(self.new_exposure.pointing, x, y)

    def artifact_kinds(self, x: Array, y: Array) -> Array:
        """Return the probable cause of a false candidate at each (`x`, `y`).

        In order of priority: one of `ARTIFACT_KINDS`, `star` or `galaxy` for the residual of a
        source above S/N 10, or `noise`.
        """
        fwhm = self.new_exposure.optics.fwhm
        regions_by_kind = {
            kind: self.defects.take(self.defects["kind"] == kind) for kind in ARTIFACT_KINDS
        }
        for kind, sources in (("star", self.stars), ("galaxy", self.galaxies)):
            snr = sources["flux"] * self.config.gain / (2 * fwhm * self.new_exposure.noise)
            bright = sources.take(snr > 10)
            regions_by_kind[kind] = bright.with_columns(
                {"radius": fwhm * (snr[snr > 10] / 10) ** 0.3}
            )
        kinds = np.full(len(x), "noise", object)
        for kind, regions in reversed(regions_by_kind.items()):
            kinds[is_near_regions(regions, x, y, max(fwhm, 2))] = kind
        return kinds


def simulate_pair(config: Config) -> Simulation:
    """Return the simulation of `config`. Raise DataError if the sky saturates a frame."""
    return next(simulate_epochs(config, 1))


def simulate_epochs(config: Config, count: int) -> Iterator[Simulation]:
    """Yield `count` consecutive nights with one reference; the first equals `simulate_pair`."""
    field = draw_field(config)
    ref, ref_defects = _simulate_frame(field, field.ref)
    for epoch in range(count):
        exposure = plan_exposure(config, True, epoch) if epoch else field.new
        new, new_defects = _simulate_frame(field, exposure)
        x, y = field.ref.pointing.to_frame(exposure.pointing, ref_defects["x"], ref_defects["y"])
        transformed = ref_defects.with_columns(
            {"x": x, "y": y, "radius": ref_defects["radius"] * config.scale}
        )
        defects = Table.concatenate([new_defects, transformed])
        yield Simulation(
            config,
            ref,
            new,
            make_truth_table(field, exposure, new.meta.image_id, defects),
            _make_catalog(field, field.stars, exposure),
            _make_catalog(field, field.galaxies, exposure),
            defects,
            field.ref,
            exposure,
        )


def simulate_references(config: Config, count: int, first: int = 0) -> Iterator[Frame]:
    """Yield references for epochs `first` to `count` - 1; epoch 0 is that of `simulate_pair`."""
    field = draw_field(config)
    for epoch in range(first, count):
        yield _simulate_frame(field, plan_exposure(config, False, epoch))[0]


def _simulate_frame(field: Field, exposure: Exposure) -> tuple[Frame, Table]:
    config, role = field.config, "new" if exposure.is_new else "ref"
    pixels, defects = expose_field(field, exposure)
    wcs = None if config.wcs == "absent" else exposure.pointing
    if config.wcs == "wrong" and not exposure.is_new:
        error = config.wcs_error / exposure.pointing.pixel_scale
        wcs = exposure.pointing.translate(0.8 * error, -0.6 * error)
    meta = Metadata(
        name=role,
        image_id=compute_image_id(role, pixels),
        mjd=exposure.mjd,
        exposure=exposure.exposure_time,
        filter="r",
        zero_point=float(exposure.zero_point - 2.5 * np.log10(config.gain)),
        gain=config.gain,
        saturation=config.saturation,
        wcs=wcs,
    )
    return Frame(pixels, meta), defects.with_columns({"frame": np.full(len(defects), role, object)})


def _make_catalog(field: Field, sources: Table, exposure: Exposure) -> Table:
    ra, dec = field.new.pointing.to_sky(sources["x"], sources["y"])
    x, y = field.new.pointing.to_frame(exposure.pointing, sources["x"], sources["y"])
    flux = (
        exposure.compute_electrons(sources["mag"])
        * exposure.compute_throughput(x, y)
        / field.config.gain
    )
    leading = {"x": x, "y": y, "ra": ra, "dec": dec, "mag": sources["mag"], "flux": flux}
    remaining = {name: values for name, values in sources.columns.items() if name not in leading}
    return replace(sources, columns=leading | remaining).take(exposure.pointing.contains(x, y))
