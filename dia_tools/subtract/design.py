"""The design matrix of the kernel fit: source stamps convolved with basis functions."""

from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.kernel import KernelField
from dia_tools.core.threads import parallel_map, split_batches
from dia_tools.numerics.field_fit import compute_gram_matrices
from dia_tools.numerics.fourier import compute_irfft, get_fast_length, transform_kernels
from dia_tools.numerics.stamps import make_radii, resize_stamps
from dia_tools.subtract.stamps import Stamps

_BATCH_SIZE = 8


@dataclass(frozen=True)
class Design:
    """Per-stamp design matrices, flattened to the pixels of the circular `aperture`."""

    columns: Array  # (n, functions, pixels)
    known_model: Array  # (n, pixels) prediction of the fixed part of the kernel
    target: Array  # (n, pixels) target stamps minus `known_model`
    weight: Array
    aperture: Array  # (size, size) boolean

    @staticmethod
    def build(stamps: Stamps, functions: Array, known: KernelField | None) -> Design:
        aperture = make_radii(stamps.radius) <= stamps.radius + 0.5
        target = stamps.target[:, aperture]
        known_model = np.zeros(target.shape, np.float32)
        if known is not None:
            weights = known.evaluate_monomials(stamps.x, stamps.y)
            known_model = np.einsum(
                "nt,ntp->np", weights, _convolve_sources(stamps, known.terms, aperture)
            )
        columns = _convolve_sources(stamps, functions, aperture)
        weight = (stamps.weight * stamps.window)[:, aperture]
        return Design(columns, known_model, target - known_model, weight, aperture)

    def compute_grams(self, nuisance_columns: Array, size: int) -> Array:
        """Return per-stamp Gram matrices of `nuisance_columns`, `size` functions and the target."""

        def process_batch(rows: slice) -> Array:
            parts = nuisance_columns[rows], self.columns[rows, :size], self.target[rows, None]
            return compute_gram_matrices(np.concatenate(parts, axis=1), self.weight[rows])

        return np.concatenate(
            parallel_map(process_batch, split_batches(len(nuisance_columns), _BATCH_SIZE))
        )

    def predict(self, coefficients: Array) -> Array:
        """Return the stamps predicted by leading `coefficients`, shared or per stamp."""
        leading = self.columns[:, : coefficients.shape[-1]]
        return (coefficients.astype(np.float32)[..., None, :] @ leading)[:, 0]

    def unflatten(self, flat: Array, fill_value: float) -> Array:
        """Return `flat` as square stamps, with `fill_value` outside the aperture."""
        images = np.full((len(flat), *self.aperture.shape), fill_value, np.float32)
        images[:, self.aperture] = flat
        return images


def _convolve_sources(stamps: Stamps, functions: Array, aperture: Array) -> Array:
    """Return the (n, functions, aperture pixels) convolutions of `stamps.source`."""
    sources = resize_stamps(stamps.source, stamps.radius + functions.shape[-1] // 2)
    size = get_fast_length(sources.shape[-1])
    kernel_spectra = transform_kernels(functions.astype(np.float32), (size, size))
    indices = ((np.argwhere(aperture) - stamps.radius) % size) @ [size, 1]
    design = np.empty((len(sources), len(functions), len(indices)), np.float32)

    def process_batch(batch: slice) -> None:
        spectra = transform_kernels(sources[batch], (size, size))
        for spectrum, result in zip(spectra, design[batch], strict=True):
            images = compute_irfft(kernel_spectra * spectrum, size)
            images.reshape(len(functions), -1).take(indices, axis=1, out=result, mode="clip")

    parallel_map(process_batch, split_batches(len(sources), _BATCH_SIZE))
    return design
