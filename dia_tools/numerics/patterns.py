"""Separation of extended patterns, such as fringes, ghosts and pickup noise, from white noise.

A pattern is concentrated in a few Fourier coefficients of each block of the plane, while noise and
point sources spread evenly over all. Each coefficient of power P is multiplied by
max(1 - t P_noise / P, 0), which leaves the flux of a point source almost unchanged.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dia_tools.core.arrays import Array
from dia_tools.numerics.fourier import compute_irfft, compute_rfft
from dia_tools.numerics.robust import compute_quantile

_DETECTION_POWER = 24  # times the noise power; noise reaches it in under one block in 10⁵
_MIN_PEAK_POWER = 60  # in some block; a weaker pattern adds little to the noise of a flux
_SHRINKAGE_POWER = 7  # t; one noise coefficient in a thousand exceeds it
_ITERATIONS = 8  # each extends the pattern further into the gaps


def fit_patterns(values: Array, block_size: int) -> Array | None:
    """Return the pattern in the plane `values`, which is NaN in gaps; None if there is none."""
    step = block_size // 2
    padding = [(step, step + -length % step) for length in values.shape]
    data = np.pad(values.astype(np.float32), padding, constant_values=np.nan)
    is_gap, pattern = np.isnan(data), np.zeros_like(data)
    # The squares of these half-overlapping windows sum to 1.
    taper = np.sin(np.pi * (np.arange(block_size, dtype=np.float32) + 0.5) / block_size)
    window = np.outer(taper, taper)

    def view_blocks(plane: Array) -> Array:
        return sliding_window_view(plane, window.shape, writeable=True)[::step, ::step]

    def measure_power(stride: int) -> tuple[Array, Array]:
        """Return the highest power of every `stride`-th block over its noise power, and that."""
        power = (
            np.abs(
                compute_rfft(view_blocks(data)[stride - 1 :: stride, stride - 1 :: stride] * window)
            )
            ** 2
        )
        power = power.reshape(*power.shape[:2], -1)
        noise = compute_quantile(power[..., ::2]) / np.log(2)  # the median of an exponential
        return power.max(axis=-1) / np.where(noise > 0, noise, np.inf), noise

    data[is_gap] = 0
    if measure_power(2)[0].max() < _MIN_PEAK_POWER:
        return None
    peak_power, noise = measure_power(1)
    rows, columns = np.nonzero(peak_power > _DETECTION_POWER)
    threshold = (_SHRINKAGE_POWER * noise[rows, columns, None, None]).astype(np.float32)
    for _ in range(_ITERATIONS):
        np.copyto(data, pattern, where=is_gap)
        spectra = compute_rfft(view_blocks(data)[rows, columns] * window)
        spectra *= 1 - threshold / np.maximum(np.abs(spectra) ** 2, threshold)
        blocks = compute_irfft(spectra, block_size) * window
        pattern[:] = 0
        for parity in range(4):  # blocks of one parity do not overlap
            group = rows % 2 * 2 + columns % 2 == parity
            view_blocks(pattern)[rows[group], columns[group]] += blocks[group]
    return pattern[step : step + values.shape[0], step : step + values.shape[1]]
