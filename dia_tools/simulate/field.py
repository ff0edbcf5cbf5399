"""The source catalogs of a simulated field, and their noiseless image."""

from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import UsageError
from dia_tools.core.table import Table
from dia_tools.simulate.config import Config
from dia_tools.simulate.events import draw_events, evaluate_events
from dia_tools.simulate.exposure import Exposure, create_rng, plan_exposure
from dia_tools.simulate.population import compute_galaxy_density, draw_galaxies, draw_magnitudes
from dia_tools.simulate.render import Component, draw_sources

_PADDING = 24  # pixels populated outside the frames, for dithers and the wings of outside sources
_MAX_SOURCES = 2 * 10**7


@dataclass(frozen=True)
class Field:
    """Catalogs on the pixel grid of `new`. `ref` and `new` are the exposures of epoch 0."""

    config: Config
    ref: Exposure
    new: Exposure
    stars: Table
    galaxies: Table
    events: Table


def draw_field(config: Config) -> Field:
    """Return random catalogs of stars, galaxies and events for `config`."""
    ref, new = plan_exposure(config, is_new=False), plan_exposure(config, is_new=True)
    square_degrees = np.prod(config.shape) * (config.plate_scale / 3600) ** 2

    rng = create_rng(config, "stars")
    x, y = _draw_positions(rng, config.stars, config.star_density * square_degrees, ref, new)
    stars = Table({"x": x, "y": y, "mag": draw_magnitudes(rng, len(x), config)})

    rng = create_rng(config, "galaxies")
    mean_count = compute_galaxy_density(config.faintest_galaxy) * square_degrees
    galaxies = []
    for count, max_mag in ((config.galaxies, config.faintest_galaxy), (config.bright_galaxies, 16)):
        x, y = _draw_positions(rng, count, mean_count, ref, new)
        galaxies.append(draw_galaxies(rng, len(x), 12, max_mag).with_columns({"x": x, "y": y}))

    events, hosts = draw_events(config, ref, new, stars)
    return Field(config, ref, new, stars, Table.concatenate([*galaxies, hosts]), events)


def render_field(field: Field, exposure: Exposure) -> Array:
    """Return the expected electrons per pixel from all sources of `field`, before attenuation."""
    image = np.zeros(exposure.pointing.shape, np.float32)
    config, grid, optics, noise = field.config, field.new.pointing, exposure.optics, exposure.noise

    x, y = grid.to_frame(exposure.pointing, field.stars["x"], field.stars["y"])
    flux = exposure.compute_electrons(field.stars["mag"])
    if exposure.is_new:
        dx, dy, log_ratio = create_rng(config, "jitter", exposure.epoch).normal(size=(3, len(x)))
        x, y = x + config.jitter * dx, y + config.jitter * dy
        flux = flux * np.exp(config.flux_scatter * log_ratio)
        # Colors have a long red tail: a gamma distribution scaled to zero mean and unit variance.
        colors = (create_rng(config, "color").gamma(2, size=len(x)) - 2) / np.sqrt(2)
        flux = flux * np.exp(config.color_term * colors)
    draw_sources(image, optics, x, y, flux, noise)

    x, y = field.galaxies["x"], field.galaxies["y"]
    pixels_per_arcsec = grid.compute_jacobian(exposure.pointing, x, y) / grid.pixel_scale
    components = _make_components(field.galaxies, pixels_per_arcsec)
    flux = exposure.compute_electrons(field.galaxies["mag"])
    draw_sources(image, optics, *grid.to_frame(exposure.pointing, x, y), flux, noise, components)

    x, y, flux = evaluate_events(field.events, exposure)
    flux = flux * exposure.compute_electrons(field.new.zero_point)
    # Events get larger stamps than static sources, because the truth table lists their fluxes.
    draw_sources(image, optics, *grid.to_frame(exposure.pointing, x, y), flux, noise / 10)
    return image


def _draw_positions(
    rng: np.random.Generator, count: int | None, mean_count: float, ref: Exposure, new: Exposure
) -> tuple[Array, Array]:
    """Return uniform random positions that cover both frames and their padding.

    The new frame contains `count` of them, or a Poisson number of mean `mean_count` if it is None.
    """
    height, width = ref.pointing.shape
    padding = _PADDING * max(ref.pointing.pixel_scale / new.pointing.pixel_scale, 1)
    x, y = np.meshgrid(np.linspace(0, width, 5), np.linspace(0, height, 5))
    footprint = np.stack(ref.pointing.to_frame(new.pointing, x.ravel(), y.ravel()), axis=-1)
    size = np.array(new.pointing.shape[::-1])
    boxes = (
        (-_PADDING * np.ones(2), size + _PADDING),
        (footprint.min(0) - padding, footprint.max(0) + padding),
    )
    density = (mean_count if count is None else count) / size.prod()
    if density * sum(np.prod(high - low) for low, high in boxes) > _MAX_SOURCES:
        raise UsageError(f"source count exceeds {_MAX_SOURCES:,}; reduce the density or the size")
    in_new = rng.uniform(-0.5, size - 0.5, (rng.poisson(mean_count) if count is None else count, 2))
    in_padding, in_ref = (
        rng.uniform(low, high, (rng.poisson(density * np.prod(high - low)), 2))
        for low, high in boxes
    )
    in_padding = in_padding[~new.pointing.contains(*in_padding.T)]
    in_ref = in_ref[~new.pointing.contains(*in_ref.T, margin=-_PADDING)]
    x, y = np.concatenate([in_new, in_padding, in_ref]).T
    return x, y


def _make_components(galaxies: Table, pixels_per_arcsec: Array) -> tuple[Component, Component]:
    """Return the disks and bulges of `galaxies`. Bulge radius increases with the bulge fraction."""
    fraction, radius, ratio = galaxies["bulge_share"], galaxies["radius"], galaxies["axis_ratio"]
    cos, sin = np.cos(np.radians(galaxies["angle"])), np.sin(np.radians(galaxies["angle"]))

    def compute_axes(radius: Array, ratio: Array) -> Array:
        ellipse = np.array([[cos, -sin * ratio], [sin, cos * ratio]]) * radius
        return pixels_per_arcsec @ ellipse.transpose(2, 0, 1)

    return (
        Component(1, 1 - fraction, compute_axes(radius, ratio)),
        Component(
            4, fraction, compute_axes(radius * (0.2 + 0.8 * fraction), np.maximum(ratio, 0.5))
        ),
    )
