"""Selection of positions for fake transients in a real frame."""

from collections.abc import Sequence

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError
from dia_tools.core.image import Image
from dia_tools.numerics.neighbors import select_separated
from dia_tools.numerics.stamps import cut_stamps

KINDS = {"random": "hostless", "galaxies": "host", "stars": "variable"}
_EDGE_MARGIN = 16  # pixels
_MIN_SEPARATION = 4  # FWHM
_HOST_RADII = 3  # half-light radii, at most
_TRIALS_PER_SOURCE = 30


def choose_positions(
    rng: np.random.Generator, image: Image, count: int, where: Sequence[str]
) -> tuple[Array, Array, Array]:
    """Return x, y and kind of `count` separated, unmasked positions, split evenly by `where`."""
    margin = min(_EDGE_MARGIN, min(image.shape) // 4)
    low, high = margin, np.array(image.shape[::-1]) - 1 - margin
    trial_count = _TRIALS_PER_SOURCE * count + 100
    pools = {
        location: _draw_positions(rng, image, location, trial_count)
        for location in dict.fromkeys(where)
    }
    pools = {location: pool for location, pool in pools.items() if len(pool)}
    if not pools:
        raise DataError(f"{image.meta.name}: detected no {' or '.join(where)}; try --where random")
    points = np.stack(list(pools.values()), axis=1).reshape(-1, 2)
    kinds = np.tile(np.array([KINDS[location] for location in pools], object), trial_count)
    is_inside = np.all((points >= low) & (points <= high), axis=1)
    selected = np.empty(0, int)
    for batch in np.array_split(np.flatnonzero(is_inside), _TRIALS_PER_SOURCE):
        x, y = points[batch].T
        is_masked = cut_stamps(image.mask, x, y, int(image.fwhm) + 1, 1).any(axis=(1, 2))
        selected = np.concatenate([selected, batch[~is_masked]])
        selected = selected[select_separated(points[selected], _MIN_SEPARATION * image.fwhm)][
            :count
        ]
        if len(selected) == count:
            return points[selected, 0], points[selected, 1], kinds[selected]
    raise DataError(
        f"{image.meta.name}: only {len(selected)} of {count} injections fit on unmasked pixels; "
        "lower --count, or add --where random"
    )


def _draw_positions(rng: np.random.Generator, image: Image, location: str, count: int) -> Array:
    if location == "random":
        return rng.uniform(0, image.shape[::-1], (count, 2))
    hosts = image.sources
    is_host = hosts.star_probability > 0.5
    if location == "galaxies":
        # Unlike two blended stars, a galaxy is also extended along its minor axis.
        is_extended = hosts.minor_fwhm / image.fwhm > 1.1 + 3 / np.maximum(hosts.snr, 1)
        is_host = is_extended & (hosts.star_probability + hosts.artifact_probability < 0.5)
    hosts = hosts[is_host & (hosts.snr > 7)]
    if not len(hosts):
        return np.empty((0, 2))
    hosts = hosts[rng.integers(len(hosts), size=count)]
    radius = np.sqrt(np.maximum(hosts.fwhm**2 - image.fwhm**2, 0)) / 2 * (location == "galaxies")
    offset = radius * rng.uniform(0, _HOST_RADII, count) * np.exp(2j * np.pi * rng.random(count))
    return hosts.points + np.column_stack([offset.real, offset.imag])
