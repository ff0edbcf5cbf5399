"""A small convolutional network on stamps, in numpy, for comparison with the boosted trees."""

from contextlib import suppress

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit

from dia_tools.core.errors import DataError
from dia_tools.numerics.photometry import render_psf_stamps
from dia_tools.numerics.stamps import cut_stamps
from training.examples import CUTOUTS_PER_FIELD, import_survey
from training.surveys import simulate_survey

RADIUS = 8  # pixels
LAYERS = ((16, 1), (32, 2), (32, 2), (64, 1))  # channels and stride of each 3 × 3 convolution
EPOCHS, BATCH_SIZE, LEARNING_RATE = 30, 128, 3e-3
TRAINING_FIELD_COUNT, TEST_FIELD_COUNT = 170, 30  # of 20 cutouts each


def generate_stamp_examples(rng, index):
    """Yield the tables of `generate_cutout_examples`, with the network's input as `stamps`."""
    for _ in range(CUTOUTS_PER_FIELD):
        with suppress(DataError):
            yield add_stamps(*import_survey(simulate_survey(rng, is_cutout=True), rng))


def add_stamps(difference, table):
    """Return `table` with stamps of the signed difference, both frames and the PSF.

    The frames are ordered bright, faint. Pixels are asinh of multiples of the new frame's noise.
    """
    quality, x, y, sign = difference.quality, table["x"], table["y"], table["sign"][:, None, None]
    pixels, new, ref = (
        np.nan_to_num(cut_stamps(plane, x, y, RADIUS, np.nan) - sky) * scale / quality.new_noise
        for plane, sky, scale in (
            (difference.pixels, 0, 1),
            (difference.science, quality.new_sky, 1),
            (difference.reference, quality.ref_sky, quality.flux_ratio),
        )
    )
    psf = 10 * quality.fwhm**2 * render_psf_stamps(difference.psf, x, y, RADIUS)
    channels = sign * pixels, np.where(sign > 0, new, ref), np.where(sign > 0, ref, new), psf
    return table.with_columns({"stamps": np.arcsinh(np.stack(channels, -1) / 2).astype("f4") / 2})


def rotate_stamps(stamps, index):
    """Return `stamps` under the `index`-th of the eight symmetries of a square."""
    return np.rot90(stamps[:, ::-1] if index >= 4 else stamps, index, (1, 2))


def propagate_forward(weights, stamps):
    """Return the log-odds of `stamps`, and each layer's input patches and activations."""
    values, layers = stamps, []
    for (_, stride), kernel, bias in zip(LAYERS, weights[:-2:2], weights[1:-2:2], strict=True):
        windows = sliding_window_view(values, (3, 3), (1, 2))[:, ::stride, ::stride]
        patches = windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, len(kernel))
        values = np.maximum(patches @ kernel + bias, 0).reshape(*windows.shape[:3], -1)
        layers.append((patches, values))
    return (values[:, 0, 0] @ weights[-2] + weights[-1])[:, 0], layers


def compute_gradients(weights, stamps, labels):
    """Return the gradient of the mean cross-entropy with respect to each of `weights`."""
    scores, layers = propagate_forward(weights, stamps)
    error = (expit(scores) - labels)[:, None] / len(labels)
    gradients = [layers[-1][1][:, 0, 0].T @ error, error.sum(axis=0)]
    error = (error @ weights[-2].T)[:, None, None]
    for index, (patches, values) in reversed(list(enumerate(layers))):
        flat_error = (error * (values > 0)).reshape(len(patches), -1)
        gradients[:0] = patches.T @ flat_error, flat_error.sum(axis=0)
        if index:
            windows = (flat_error @ weights[2 * index].T).reshape(*values.shape[:3], 3, 3, -1)
            error, stride = np.zeros_like(layers[index - 1][1]), LAYERS[index][1]
            extent = stride * values.shape[1]
            for row, column in np.ndindex(3, 3):
                box = np.s_[:, row : row + extent : stride, column : column + extent : stride]
                error[box] += windows[:, :, :, row, column]
    return gradients


def train_network(stamps, labels):
    """Return weights fitted by Adam with a decaying rate, on randomly rotated `stamps`."""
    rng, weights, input_count = np.random.default_rng(0), [], stamps.shape[-1]
    for output_count, taps in [*((channels, 9) for channels, _ in LAYERS), (1, 1)]:
        kernel = rng.standard_normal((taps * input_count, output_count), "f4")
        weights += [kernel * (2 / len(kernel)) ** 0.5, np.zeros(output_count, "f4")]
        input_count = output_count
    moments = [np.zeros((2, *weight.shape), "f4") for weight in weights]
    step_count = EPOCHS * len(labels) // BATCH_SIZE
    for step in range(1, step_count + 1):
        rows = rng.integers(len(labels), size=BATCH_SIZE)
        batch = rotate_stamps(stamps[rows], rng.integers(8)), labels[rows].astype("f4")
        rate = LEARNING_RATE * (1 - step / step_count) * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        for weight, gradient, (mean, square) in zip(
            weights, compute_gradients(weights, *batch), moments, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            weight -= rate * mean / (np.sqrt(square) + 1e-8)
    return weights


def predict_network(weights, stamps):
    """Return the probability of a real source, from the mean log-odds over the symmetries."""
    scores = [propagate_forward(weights, rotate_stamps(stamps, index))[0] for index in range(8)]
    return expit(np.mean(scores, axis=0))
