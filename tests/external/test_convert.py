from dataclasses import replace

import numpy as np
import pytest
from external.scenes import FLUX_RATIO, NOISE, make_external, render_moffat, replace_pixels

from dia_tools.core.errors import DataError, DiaWarning, InputError
from dia_tools.core.frame import Frame
from dia_tools.core.mask import NO_DATA
from dia_tools.detect import detect
from dia_tools.external import ExternalDifference, import_difference
from dia_tools.learn.features import add_features
from dia_tools.learn.files import read_model
from dia_tools.learn.model import classify


def detect_central_source(external):
    candidates = detect(import_difference(external))
    center = (len(external.difference.pixels) - 1) / 2
    source = candidates.take(np.hypot(candidates["x"] - center, candidates["y"] - center) < 1)
    assert len(source) == 1
    return source


@pytest.fixture(scope="module")
def whole_frame():
    return make_external(size=200, star_count=40, flux=8000)


@pytest.mark.parametrize("size, flux", [(30, 3000), (63, -3000)])
def test_import_difference_cutout_recovers_flux(size, flux):
    source = detect_central_source(replace(make_external(size, flux=flux), fwhm=2.5))
    assert abs(source["flux"][0] - flux) < 3 * source["flux_err"][0] < 0.15 * abs(flux)


def test_import_difference_whole_frame_measures_psf_ratio_and_flux(whole_frame):
    difference = import_difference(whole_frame)
    assert difference.quality.stars > 25
    assert difference.quality.fwhm == pytest.approx(2.5, rel=0.04)
    assert difference.quality.flux_ratio == pytest.approx(FLUX_RATIO, rel=0.02)
    assert detect(difference)["flux"] == pytest.approx([8000], rel=0.05)


@pytest.mark.parametrize("estimate", [None, 1.3, 5.5])
def test_import_difference_inaccurate_fwhm_is_refined_on_stars(estimate):
    quality = import_difference(replace(make_external(), fwhm=estimate)).quality
    assert quality.fwhm == pytest.approx(2.5, rel=0.06)
    assert quality.flux_ratio == pytest.approx(FLUX_RATIO, rel=0.05)


def test_import_difference_cosmic_ray_does_not_narrow_psf():
    pixels = make_external(flux=0).difference.pixels.copy()
    pixels[31, 31:33] += 3000
    quality = import_difference(ExternalDifference(Frame(pixels), fwhm=2.5)).quality
    assert quality.fwhm == pytest.approx(2.5, rel=0.06)


@pytest.mark.parametrize("blur", [0, 1.0])
def test_import_difference_score_has_unit_variance_in_correlated_noise(blur):
    frame = make_external(size=200, flux=0, star_count=0, blur=blur).difference
    difference = import_difference(ExternalDifference(frame, fwhm=2.5))
    # About 2,000 independent samples give σ to 1.6%.
    assert difference.score.std() == pytest.approx(1, abs=0.05)
    assert (difference.quality.noise_scale > 1.3) == (blur > 0)


@pytest.mark.parametrize("omitted", [["new"], ["ref"], ["new", "ref"]])
def test_import_difference_missing_frame_gives_empty_columns_and_classifies(omitted):
    external = replace(make_external(), fwhm=2.5, **dict.fromkeys(omitted))
    source = classify(add_features(detect_central_source(external)), read_model())
    for name, role in (("new", "bright"), ("ref", "faint")):
        assert np.isnan(source[f"{name}_flux"][0]) == (name in omitted)
        assert source[f"lacks_{role}_frame"][0] == (name in omitted)
    assert np.isnan(source["own_growth"][0]) == ("new" in omitted)
    assert np.isnan(source["scene_flux"][0]) == ("ref" in omitted)
    assert source["is_real"][0] == 1


def test_import_difference_reversed_sign_is_corrected_with_warning():
    external = make_external()
    with pytest.warns(DiaWarning, match="reference minus new"):
        source = detect_central_source(replace_pixels(external, -external.difference.pixels))
    assert source["flux"][0] > 0


@pytest.mark.parametrize("scale", [1e-18, 1e15])
def test_import_difference_extreme_units_preserve_score(scale):
    external = make_external()
    frames = (Frame(f.pixels * scale) for f in (external.difference, external.new, external.ref))
    score = import_difference(ExternalDifference(*frames)).score
    np.testing.assert_allclose(score, import_difference(external).score, atol=0.05)


def test_import_difference_supplied_planes_mask_pixels_and_set_psf():
    external = make_external()
    pixels, sigma = external.difference.pixels + 50, np.full((63, 63), NOISE)
    pixels[:4], pixels[50, 50], sigma[:, :10], sigma[:, 55:] = np.nan, 1e6, 0, 10 * NOISE
    psf = render_moffat(21, 10, 10, 7.0, 2.5)
    external = replace_pixels(external, pixels, mask=pixels > 1e5, sigma=sigma, psf=psf)
    difference = import_difference(external)
    assert np.array_equal(difference.mask & NO_DATA > 0, ~(pixels < 1e5) | (sigma == 0))
    assert difference.variance[30, 60] == pytest.approx(100 * difference.variance[30, 30])
    assert detect(difference)["flux"][0] == pytest.approx(3000, rel=0.1)


def test_import_difference_misaligned_reference_fails(whole_frame):
    with pytest.raises(DataError, match="aligned"):
        import_difference(replace(whole_frame, ref=Frame(np.roll(whole_frame.ref.pixels, 9, 0))))


@pytest.mark.parametrize(
    "external, error, message",
    [
        (ExternalDifference(Frame(np.ones((12, 40)))), InputError, "16 per axis"),
        (ExternalDifference(Frame(np.zeros((40, 40))), fwhm=2), DataError, "noise"),
        (ExternalDifference(Frame(np.full((40, 40), np.nan)), fwhm=2), DataError, "noise"),
        (replace(make_external(), ref=Frame(np.ones((63, 60)))), InputError, "60 × 63"),
        (make_external(flux=0, star_count=0), DataError, "--fwhm"),
    ],
)
def test_import_difference_unusable_input_fails(external, error, message):
    with pytest.raises(error, match=message):
        import_difference(external)
