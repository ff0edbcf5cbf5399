import numpy as np
import pytest
from detect.synthetic import compute_flux_error, make_difference, render_star

from dia_tools.detect import detect

FWHM, SHAPE, PAIR_COUNT = 3.0, (240, 240), 36


@pytest.mark.parametrize(
    ("separation", "flux_ratio"),
    [(1.2, -1), (1.5, -0.5), (1.5, 1), (1.8, 1), (2.0, 0.5), (2.5, 0.3)],
)
def test_detect_blended_pairs_have_unbiased_fluxes_and_positions(separation, flux_ratio):
    """`separation` is in FWHM; a negative `flux_ratio` pairs a rising and a fading source."""
    rng = np.random.default_rng(4)
    x_grid, y_grid = 40 * np.indices((6, 6)).reshape(2, -1) + 20 + rng.random((2, PAIR_COUNT))
    angle = rng.uniform(0, 2 * np.pi, PAIR_COUNT)
    x = np.append(x_grid, x_grid + separation * FWHM * np.cos(angle))
    y = np.append(y_grid, y_grid + separation * FWHM * np.sin(angle))
    flux = 60 * compute_flux_error(FWHM) * np.repeat([1, flux_ratio], PAIR_COUNT)
    signal = sum(render_star(SHAPE, *source, FWHM) for source in zip(x, y, flux, strict=True))
    candidates = detect(make_difference(signal.clip(0), -signal.clip(None, 0), FWHM), 8)
    assert len(candidates) == len(x)

    distances = np.hypot(candidates["x"] - x[:, None], candidates["y"] - y[:, None])
    matches = candidates.take(distances.argmin(axis=1))
    pulls = ((matches["flux"] - flux) / matches["flux_err"]).reshape(2, -1)
    separations = np.hypot(*(np.diff(matches[axis].reshape(2, -1), axis=0) for axis in "xy"))
    assert np.abs(pulls.mean(axis=1)).max() < 4 / np.sqrt(PAIR_COUNT)
    assert pulls.std() < 1 + 4 / np.sqrt(2 * pulls.size)  # `flux_err` covers the scatter
    assert separations.mean() / FWHM == pytest.approx(separation, abs=0.02)
