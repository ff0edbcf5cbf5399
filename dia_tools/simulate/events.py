"""Transient, variable and moving sources ("events"), and their host galaxies."""

import numpy as np
from scipy.spatial import KDTree

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError
from dia_tools.core.table import Table
from dia_tools.simulate.config import Config
from dia_tools.simulate.exposure import Exposure, compute_ideal_flux_error, create_rng
from dia_tools.simulate.optics import FLUX_PER_PEAK
from dia_tools.simulate.population import draw_galaxies, draw_log_uniform

_MARGIN = 16  # minimum distance from the edge of either frame, pixels
_SEPARATION = 4  # distance between events, FWHM; not enforced where the frame is too small
_HOST_COLUMNS = ("mag", "radius", "redshift", "bulge_share", "axis_ratio")
_DEFAULTS = dict.fromkeys(("ref_flux", "new_flux", "step_x", "step_y"), 0.0) | {
    f"host_{name}": np.nan for name in ("distance", *_HOST_COLUMNS)
}


def draw_events(config: Config, ref: Exposure, new: Exposure, stars: Table) -> tuple[Table, Table]:
    """Return the events and their host galaxies, on the pixel grid of `new`.

    Columns `ref_flux` and `new_flux` hold the flux in the reference and in the first new frame, in
    electrons at the zero point of `new`. For a variable they exclude the star's static flux.
    """
    rng = create_rng(config, "events")
    fwhm = max(new.optics.fwhm, ref.optics.fwhm * config.scale)
    counts = {
        "host": config.transients,
        "core": config.core_transients,
        "hostless": config.hostless,
        "bright": config.bright_transients,
        "fading": config.fading,
        "asteroid": config.asteroids,
    }
    x, y = _draw_positions(rng, sum(counts.values()), ref, new, fwhm)
    errors = compute_ideal_flux_error(ref, new, x, y) / new.compute_throughput(x, y)
    flux = errors * draw_log_uniform(rng, config.min_snr, config.max_snr, len(x))
    events = Table({"x": x, "y": y, "new_flux": flux, "error": errors})
    kinds = np.repeat(list(counts), list(counts.values()))
    hosted, core, hostless, bright, fading, moving = (events.take(kinds == k) for k in counts)

    hosted, hosts = _assign_hosts(
        rng, hosted, config, 14, config.faintest_host, config.max_host_distance
    )
    contrast = rng.uniform(config.min_host_contrast, config.max_host_contrast, len(hosted))
    hosted = hosted.with_columns({"new_flux": new.compute_electrons(hosted["host_mag"] + contrast)})
    # The faintest host of a core transient would have S/N 30 as a point source.
    max_mag = float(np.clip(new.zero_point - 2.5 * np.log10(100 * new.noise * fwhm), 14, 24))
    core, core_hosts = _assign_hosts(rng, core, config, max_mag - 4, max_mag, 0.1, uniform_mag=True)
    saturation_flux = config.saturation * config.gain * FLUX_PER_PEAK * new.optics.fwhm**2
    max_flux = config.max_overexposure * saturation_flux
    bright_flux = draw_log_uniform(rng, 100 * bright["error"], max_flux, len(bright))
    step = rng.uniform(1.5, 5, len(moving)) * fwhm * np.exp(2j * np.pi * rng.random(len(moving)))
    origins = moving.with_columns({"x": moving["x"] - step.real, "y": moving["y"] - step.imag})
    groups = [
        ("host", hosted),
        ("core", core),
        ("hostless", hostless),
        ("bright", bright.with_columns({"new_flux": bright_flux})),
        ("fading", _move_flux_to_reference(fading)),
        ("variable", _draw_variables(rng, config, ref, new, stars, saturation_flux)),
        ("asteroid", _move_flux_to_reference(origins)),
        ("asteroid", moving.with_columns({"step_x": step.real, "step_y": step.imag})),
    ]
    events = Table.concatenate([_fill_default_columns(kind, group) for kind, group in groups])
    events = events.with_columns({"timescale": draw_log_uniform(rng, 3, 20, len(events))})
    return events, Table.concatenate([hosts, core_hosts])


def evaluate_events(events: Table, exposure: Exposure) -> tuple[Array, Array, Array]:
    """Return x, y and flux of `events` at the epoch of `exposure`.

    Transients decay exponentially, variables are periodic and asteroids move linearly.
    """
    if not exposure.is_new:
        return events["x"], events["y"], events["ref_flux"]
    phase = exposure.epoch / events["timescale"]
    kind = events["kind"]
    factor = np.select(
        [kind == "asteroid", kind == "variable"], [1, np.cos(np.pi * phase) ** 2], np.exp(-phase)
    )
    x, y = (events[axis] + exposure.epoch * events[f"step_{axis}"] for axis in "xy")
    return x, y, events["new_flux"] * factor


def _is_in_overlap(ref: Exposure, new: Exposure, x: Array, y: Array) -> Array:
    margin = _MARGIN * new.pointing.pixel_scale / ref.pointing.pixel_scale
    in_ref = ref.pointing.contains(*new.pointing.to_frame(ref.pointing, x, y), margin=margin)
    return in_ref & new.pointing.contains(x, y, margin=_MARGIN)


def _draw_positions(
    rng: np.random.Generator, count: int, ref: Exposure, new: Exposure, fwhm: float
) -> tuple[Array, Array]:
    points = rng.uniform(0, new.pointing.shape[::-1], (100 * count + 1000, 2))
    points = points[_is_in_overlap(ref, new, *points.T)][: 2 * count]
    if len(points) < count:
        raise DataError(f"frame overlap is too small for {count} sources; reduce the shift")
    is_crowded = np.zeros(len(points), bool)
    is_crowded[KDTree(points).query_pairs(_SEPARATION * fwhm, output_type="ndarray")[:, 1]] = True
    x, y = points[np.argsort(is_crowded, kind="stable")[:count]].T
    return x, y


def _assign_hosts(
    rng: np.random.Generator,
    events: Table,
    config: Config,
    min_mag: float,
    max_mag: float,
    max_distance: float,
    uniform_mag: bool = False,
) -> tuple[Table, Table]:
    """Return `events` with host columns, and a galaxy within `max_distance` radii of each.

    Host magnitudes follow the luminosity function, or a uniform distribution if `uniform_mag`.
    """
    hosts = draw_galaxies(rng, len(events), min(min_mag, max_mag - 1), max_mag)
    if uniform_mag:
        hosts = hosts.with_columns({"mag": rng.uniform(min_mag, max_mag, len(events))})
    distance = rng.uniform(0, max_distance, len(events))
    offset = distance * hosts["radius"] / config.plate_scale
    offset = offset * np.exp(2j * np.pi * rng.random(len(events)))
    host_columns = {f"host_{name}": hosts[name] for name in _HOST_COLUMNS}
    return (
        events.with_columns({**host_columns, "host_distance": distance}),
        hosts.with_columns({"x": events["x"] - offset.real, "y": events["y"] - offset.imag}),
    )


def _draw_variables(
    rng: np.random.Generator,
    config: Config,
    ref: Exposure,
    new: Exposure,
    stars: Table,
    saturation_flux: float,
) -> Table:
    """Return flux changes for random `stars` of S/N ≳ 15 below a quarter of `saturation_flux`."""
    flux = new.compute_electrons(stars["mag"])
    is_eligible = (flux > 30 * new.noise * new.optics.fwhm) & (flux < saturation_flux / 4)
    is_eligible &= _is_in_overlap(ref, new, stars["x"], stars["y"])
    rows = np.flatnonzero(is_eligible)
    rows = np.sort(rows[np.argsort(-flux[rows])[: config.variable_rank]])
    rows = rng.permutation(rows)[: config.variables]
    amplitude = draw_log_uniform(rng, config.min_variation, config.max_variation, len(rows))
    change = flux[rows] * (10 ** (0.4 * (amplitude * rng.choice([-1, 1], len(rows)))) - 1)
    return Table({"x": stars["x"][rows], "y": stars["y"][rows], "new_flux": change})


def _move_flux_to_reference(events: Table) -> Table:
    return events.with_columns({"ref_flux": events["new_flux"], "new_flux": np.zeros(len(events))})


def _fill_default_columns(kind: str, events: Table) -> Table:
    columns = {"x": events["x"], "y": events["y"], "kind": np.full(len(events), kind, object)}
    for name, default in _DEFAULTS.items():
        columns[name] = events.columns.get(name, np.full(len(events), default))
    return Table(columns)
