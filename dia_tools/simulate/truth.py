"""The truth table of a simulation, and the lookup of artifact regions."""

import numpy as np
from scipy.spatial import KDTree

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.simulate.events import evaluate_events
from dia_tools.simulate.exposure import Exposure, compute_ideal_flux_error
from dia_tools.simulate.field import Field

# In order of priority, for positions where artifacts overlap.
ARTIFACT_KINDS = (
    "cosmic_spot",
    "cosmic_track",
    "cosmic_worm",
    "hot_pixel",
    "dip",
    "bleed",
    "saturation",
    "bad_column",
    "satellite",
    "spike",
    "ghost",
)


def make_truth_table(field: Field, new: Exposure, image_id: str, defects: Table) -> Table:
    """Return one row per event on `new`; `flux` is new minus reference, in counts."""
    config, events = field.config, field.events
    x, y, flux = evaluate_events(events, new)
    ra, dec = field.new.pointing.to_sky(x, y)
    x, y = field.new.pointing.to_frame(new.pointing, x, y)
    unattenuated = (flux - events["ref_flux"]) * new.compute_electrons(field.new.zero_point)
    electrons = unattenuated * new.compute_throughput(x, y)
    saturated_regions = defects.take(np.isin(defects["kind"], ["saturation", "bleed"]))
    fwhm = max(new.optics.fwhm, field.ref.optics.fwhm * config.scale)
    frame_columns = {
        "mjd": new.mjd,
        "aperture": config.aperture,
        "exposure_time": new.exposure_time,
        "plate_scale": config.plate_scale,
        "ref_seeing": config.ref_seeing,
        "new_seeing": new.optics.seeing * new.optics.pixel_scale,
        "ref_sky_mag": config.ref_sky,
        "new_sky_mag": new.sky_mag,
        "star_density": config.star_density if config.stars is None else np.nan,
        "star_slope": config.star_slope,
    }
    truth = Table(
        {
            "image_id": np.full(len(x), image_id, object),
            "x": x,
            "y": y,
            "flux": electrons / config.gain,
            "mag": new.zero_point - 2.5 * np.log10(np.maximum(np.abs(unattenuated), 1e-9)),
            "snr_ideal": np.abs(electrons) / compute_ideal_flux_error(field.ref, new, x, y),
            "saturated": is_near_regions(saturated_regions, x, y, 2 * fwhm).astype(float),
            "kind": events["kind"],
            "source": np.arange(1.0, len(x) + 1),
            "ra": ra,
            "dec": dec,
            **{name: events[name] for name in events.columns if name.startswith("host_")},
            **{name: np.full(len(x), float(value)) for name, value in frame_columns.items()},
        },
        "truth",
    )
    return truth.take(new.pointing.contains(x, y))


def is_near_regions(regions: Table, x: Array, y: Array, margin: float) -> Array:
    """Return whether each position is within `margin` pixels of a circle in `regions`."""
    is_near = np.zeros(len(x), bool)
    if len(x) and len(regions):
        centers = np.column_stack([regions["x"], regions["y"]])
        neighbors = KDTree(np.column_stack([x, y])).query_ball_point(
            centers, regions["radius"] + margin
        )
        is_near[np.concatenate(neighbors).astype(int)] = True
    return is_near
