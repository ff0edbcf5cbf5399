"""Transparency that varies over a frame: patchy cloud and a linear gradient."""

from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.simulate.config import Config

_WAVE_COUNT = 6
_GRID_SIZE = 65  # samples per axis for normalization: over six per wavelength at cloud_scale 0.2


@dataclass(frozen=True)
class Transmission:
    """T = (1 + Re(gradient · (z - center))) (1 - cloud · p), at pixel position z = x + iy.

    The cloud pattern p is a sum of plane waves, scaled to the range [0, 1] over the frame.
    """

    center: complex
    gradient: complex  # per pixel
    cloud: float
    wavevectors: Array  # complex, rad/pixel
    phases: Array
    pattern_range: tuple[float, float]

    def __call__(self, x: Array, y: Array) -> Array:
        offset = x + 1j * y - self.center
        pattern = np.interp(
            _sum_waves(offset, self.wavevectors, self.phases), self.pattern_range, (0, 1)
        )
        return (1 + (self.gradient * offset).real) * (1 - self.cloud * pattern)


def draw_transmission(rng: np.random.Generator, config: Config) -> Transmission:
    """Return a new frame's transmission, with a random gradient direction and cloud pattern."""
    height, width = config.shape
    size = max(height, width)
    gradient = config.flux_gradient / size * np.exp(2j * np.pi * rng.random())
    wavelengths = config.cloud_scale * size * 2 ** rng.uniform(-1, 1, _WAVE_COUNT)
    directions, phases = rng.uniform(0, 2 * np.pi, (2, _WAVE_COUNT))
    wavevectors = 2 * np.pi / wavelengths * np.exp(1j * directions)
    grid = np.linspace(-0.5, 0.5, _GRID_SIZE)
    pattern = _sum_waves(width * grid + 1j * height * grid[:, None], wavevectors, phases)
    center, pattern_range = complex(width - 1, height - 1) / 2, (pattern.min(), pattern.max())
    return Transmission(center, gradient, config.cloud, wavevectors, phases, pattern_range)


def _sum_waves(offset: Array, wavevectors: Array, phases: Array) -> Array:
    waves = zip(wavevectors, phases, strict=True)
    return np.asarray(sum(np.cos((k * offset).real + phase) for k, phase in waves))
