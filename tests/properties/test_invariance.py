"""Invariance of the candidates under transformations of the frames, for each method."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from astropy.io import fits
from harness.fixtures import FAST_SETTINGS, get_columns, parse_rows
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dia_tools.align import align
from dia_tools.core.frame import Frame
from dia_tools.detect import detect
from dia_tools.simulate import Config, simulate_pair
from dia_tools.subtract import METHODS

SIZE = 144
MIN_SNR = 8  # a fainter candidate may cross the detection threshold of 5
parametrize_methods = pytest.mark.parametrize("method", sorted(METHODS))
seeds = st.integers(0, 11)


@cache
def simulate_frames(seed):
    config = Config(seed=seed, size=SIZE, stars=50, brightest_star=13, faintest_star=18, galaxies=2)
    config = replace(config, transients=0, hostless=4, fading=3, min_snr=12, max_snr=60)
    simulation = simulate_pair(config.remove_misalignment())
    return simulation.ref.pixels, simulation.new.pixels


def measure_candidates(method, ref, new, gain=None):
    """Return rows of x, y, flux and flux_err. The frames have no header values but `gain`."""
    pair = align(
        *(Frame(np.array(pixels, np.float32, order="C"), gain=gain) for pixels in (ref, new))
    )
    table = detect(METHODS[method](pair))
    return np.column_stack([table[name] for name in ("x", "y", "flux", "flux_err")])


@cache
def measure_baseline(method, seed, gain=None):
    baseline = measure_candidates(method, *simulate_frames(seed), gain)
    assert len(baseline) >= 6
    return baseline


def assert_same_candidates(actual, expected, max_sigmas, max_pixels, check_errors=True):
    """Assert that each row above MIN_SNR in either table has a match in the other."""
    for rows, other_rows in ((actual, expected), (expected, actual)):
        for x, y, flux, error in rows[np.abs(rows[:, 2] / rows[:, 3]) > MIN_SNR]:
            match = other_rows[np.hypot(other_rows[:, 0] - x, other_rows[:, 1] - y).argmin()]
            assert np.hypot(match[0] - x, match[1] - y) < max_pixels
            assert abs(match[2] - flux) < max_sigmas * error
            assert not check_errors or match[3] == pytest.approx(error, rel=max_sigmas / 4)


@parametrize_methods
@settings(FAST_SETTINGS, max_examples=1)
@given(seed=seeds, exponent=st.floats(-20, 10))
@example(seed=1, exponent=-23.0)
@example(seed=2, exponent=10.0)
def test_detect_scaled_frames_scales_fluxes(method, seed, exponent):
    scale = 10**exponent
    actual = measure_candidates(
        method, *(pixels.astype(float) * scale for pixels in simulate_frames(seed))
    )
    assert_same_candidates(
        actual / (1, 1, scale, scale), measure_baseline(method, seed), 0.05, 0.01
    )


@parametrize_methods
@settings(FAST_SETTINGS, max_examples=2)
@given(seed=seeds, offset=st.integers(-20_000, 20_000))
def test_detect_offset_frames_gives_same_candidates(method, seed, offset):
    offset_frames = [pixels + np.float32(offset) for pixels in simulate_frames(seed)]
    assert_same_candidates(
        measure_candidates(method, *offset_frames, gain=1),
        measure_baseline(method, seed, 1),
        0.05,
        0.01,
    )
    # An unknown gain is estimated from the sky level, so the errors of bright sources change.
    assert_same_candidates(
        measure_candidates(method, *offset_frames),
        measure_baseline(method, seed),
        0.5,
        0.1,
        check_errors=False,
    )


@parametrize_methods
@settings(FAST_SETTINGS, max_examples=3)
@given(seed=seeds, axes=st.sampled_from(["x", "y", "xy", "t", "xt"]))
def test_detect_flipped_or_transposed_frames_transforms_positions(method, seed, axes):
    ref, new = simulate_frames(seed)
    expected = measure_baseline(method, seed).copy()
    for axis in (axis for axis in (0, 1) if "xy"[axis] in axes):
        ref, new = np.flip(ref, 1 - axis), np.flip(new, 1 - axis)
        expected[:, axis] = SIZE - 1 - expected[:, axis]
    if "t" in axes:
        ref, new, expected = ref.T, new.T, expected[:, [1, 0, 2, 3]]
    assert_same_candidates(measure_candidates(method, ref, new), expected, 0.5, 0.1)


@parametrize_methods
@settings(FAST_SETTINGS, max_examples=3)
@given(seed=seeds)
def test_detect_swapped_frames_negates_fluxes(method, seed):
    """The flux ratio is 1, so the absolute fluxes are unchanged."""
    actual = measure_candidates(method, *simulate_frames(seed)[::-1])
    assert_same_candidates(actual * (1, 1, -1, 1), measure_baseline(method, seed), 1, 0.1)


@parametrize_methods
def test_pipe_extreme_units_gives_same_features(runner, method):
    """The factors take the sky to 10⁻²⁰, or the brightest stars to 10¹⁰."""
    tables = []
    for factor in (1, 1e-23, 1e6):
        for name in ("ref", "new"):
            pixels, header = runner.read_frame(f"{name}.fits")
            header.update(GAIN=header["GAIN"] / factor, SATURATE=header["SATURATE"] * factor)
            header["MAGZP"] += 2.5 * np.log10(factor)
            fits.writeto(runner / f"a-{name}.fits", pixels * factor, header, overwrite=True)
        table = b""
        for line in (
            *("dia-align a-ref.fits a-new.fits", f"dia-subtract --method {method}"),
            *("dia-detect", "dia-features", "dia-classify"),
        ):
            table = runner.run(line, table)
        tables.append(parse_rows(table))
    names = [name for name in tables[0][0] if name.startswith("f_")]
    unscaled, *scaled_tables = (
        get_columns(table, "x", "y", "mag", "snr", "p_real", *names) for table in tables
    )
    for scaled in scaled_tables:
        np.testing.assert_allclose(scaled[:, :3], unscaled[:, :3], atol=0.005)
        np.testing.assert_allclose(scaled[:, 3:], unscaled[:, 3:], rtol=0.02, atol=0.05)
