"""Each option on a field with a known kernel, fluxes and noise."""

import numpy as np
import pytest
from pytest import approx

from dia_tools.core.errors import DataError
from dia_tools.hotpants.kernel_table import fit_table_column
from dia_tools.numerics.robust import compute_mad_sigma

FILL = np.float32(1e-30)
INNER = np.s_[20:-20, 20:-20]


def measure_flux(result, field):
    x, y = field.transient
    return result.planes.difference[y - 7 : y + 8, x - 7 : x + 8].sum()


def get_kernel(result):
    return result.regions[0].match.kernel


def replace_pixels(pixels, where, value):
    pixels = pixels.copy()
    pixels[where] = value
    return pixels


@pytest.mark.parametrize("normalise", "tiu")
@pytest.mark.parametrize("swapped", [False, True])
def test_subtract_selects_direction_and_units(run_subtraction, field, swapped, normalise):
    frames = [{"pixels": field.new}, {"pixels": field.ref}][:: -1 if swapped else 1]
    result = run_subtraction(*frames, normalise=normalise)
    assert get_kernel(result).convolved == ("new" if swapped else "ref")
    assert get_kernel(result).mean_sum == approx(field.ratio, rel=0.005)
    scale = 1 / field.ratio if normalise == ("i" if swapped else "t") else 1
    sign, planes = -1 if swapped else 1, result.planes
    # The aperture's noise is 1% of the flux.
    assert measure_flux(result, field) == approx(sign * scale * field.flux, rel=0.03)
    assert np.median(planes.noise[INNER]) == approx(scale * field.noise, rel=0.02)
    assert compute_mad_sigma(planes.scaled[INNER]) == approx(1, abs=0.03)
    exact_scale = result.regions[0].match.scale
    restored = planes.convolved + sign * planes.difference
    np.testing.assert_allclose(restored[INNER], exact_scale * field.new[INNER], rtol=1e-5)


def test_noise_on_stars_matches_scatter(run_subtraction, field):
    scaled = run_subtraction().planes.scaled
    cores = [scaled[y - 2 : y + 3, x - 2 : x + 3] for x, y in np.rint(field.stars).astype(int)]
    assert np.std(cores) == approx(1, abs=4 / np.sqrt(2 * np.size(cores)))


def test_noise_follows_gain_read_noise_pedestal_and_noise_planes(run_subtraction, field):
    noiseless = {"noise": np.zeros(field.ref.shape, np.float32)}
    ramp = np.broadcast_to(np.linspace(20, 30, 280, dtype=np.float32), field.new.shape)
    options = run_subtraction(
        {"gain": 0.5, "read_noise": 10, "pedestal": 100}, noiseless
    ).planes.noise
    np.testing.assert_allclose(options[INNER] ** 2, (field.new[INNER] - 100) * 2 + 400, rtol=1e-4)
    np.testing.assert_allclose(
        run_subtraction({"noise": ramp}, noiseless).planes.noise[INNER], ramp[INNER], 1e-4
    )
    linear = run_subtraction(convolve_variance=True).planes.noise
    expected = field.variance["new"] + field.ratio * field.variance["ref"]
    assert np.median(linear[INNER]) ** 2 == approx(expected, rel=0.03)


@pytest.mark.parametrize("options", [{}, {"gain": None, "read_noise": None}])
def test_sky_subtracted_frames_keep_their_pixels_and_noise(run_subtraction, field, options):
    frames = [{"pixels": getattr(field, n) - field.sky[n], **options} for n in ("new", "ref")]
    result = run_subtraction(*frames)
    assert not result.planes.mask[INNER].any()
    assert np.median(result.planes.noise[INNER]) == approx(field.noise, rel=0.04)
    assert measure_flux(result, field) == approx(field.flux, rel=0.03)


def test_subtract_accepts_extreme_pixel_units(run_subtraction, field):
    unknown = {"gain": None, "read_noise": None}
    scaled_new, scaled_ref = field.new * np.float32(1e-20), field.ref * np.float32(1e6)
    result = run_subtraction({"pixels": scaled_new, **unknown}, {"pixels": scaled_ref, **unknown})
    assert get_kernel(result).mean_sum * 1e26 == approx(field.ratio, rel=0.005)
    assert compute_mad_sigma(result.planes.scaled[INNER]) == approx(1, abs=0.04)


def test_mask_bits_and_fill_values(run_subtraction, field):
    new = replace_pixels(field.new, ([52] * 4, [52, 87, 122, 157]), [9e4, 100, np.nan, -99])
    ref = replace_pixels(field.ref, (154, 52), 9e4)
    input_mask = replace_pixels(np.zeros(new.shape, np.uint16), ([86, 86], [52, 87]), [1, 0x80])
    result = run_subtraction(
        {"pixels": new, "upper": 5e4, "lower": 200, "mask": input_mask},
        {"pixels": ref, "upper": 5e4, "mask": np.roll(input_mask & 1, 105, axis=1)},
        kernel_radius=8,
        fill=-99,
        noise_fill=1e6,
    )
    mask, difference = result.planes.mask, result.planes.difference
    assert list(mask[52, [52, 87, 122, 157]]) == [0x8082, 0x8084, 0x8088, 0x8085]
    assert list(mask[86, [52, 53, 87, 157, 165, 166]]) == [0x21, 0, 0x80A0, 0x61, 0x40, 0]
    # Only the convolved frame's flags spread: bad under the kernel's core, OK under its wings.
    assert list(mask[154, [52, 53, 60, 61]]) == [0x8092, 0x8010, 0x40, 0]
    assert list(mask[100, [7, 8, -9, -8]]) == [0x8000, 0, 0, 0x8000]
    is_bad = mask & 0x8000 != 0
    assert np.array_equal(difference == -99, is_bad)
    assert np.array_equal(result.planes.noise == 1e6, is_bad)
    assert np.isfinite(difference).all()


def test_fill_bad_and_min_good_fraction_control_mask(run_subtraction, field):
    template = {"pixels": replace_pixels(field.ref, (154, 52), 9e4), "upper": 5e4}
    planes = run_subtraction(
        template=template, fill_bad=False, min_good_fraction=1.0, kernel_radius=8
    ).planes
    assert planes.mask[154, 56] == 0x8010
    assert planes.difference[154, 52] < -5000 and planes.difference[0, 0] == FILL


def test_input_mask_preserves_source_flux(run_subtraction, field):
    x, y = field.transient
    mask = replace_pixels(
        np.zeros(field.new.shape, np.uint16), np.s_[y - 2 : y + 3, x - 2 : x + 3], 1
    )
    assert measure_flux(run_subtraction({"mask": mask}), field) == approx(field.flux, rel=0.03)


def test_rescale_ok_noise_matches_measured_scatter(run_subtraction, field):
    patch = np.s_[14:24, 20:260]
    noisy = replace_pixels(field.new, patch, np.random.default_rng(1).normal(900, 100, (10, 240)))
    mask = replace_pixels(np.zeros(noisy.shape, np.uint16), patch, 1)
    planes = run_subtraction({"pixels": noisy, "mask": mask}, rescale_ok_noise=True).planes
    assert planes.scaled[patch].std() == approx(1, abs=0.08)
    assert np.median(planes.noise[40:-20, 20:-20]) == approx(field.noise, rel=0.02)


def test_kernel_size_basis_and_order(run_subtraction, field):
    kernel = get_kernel(
        run_subtraction(kernel_radius=6, gaussians=((1.2, 0),), kernel_order=1)
    ).field
    assert kernel.terms.shape == (3, 13, 13)
    assert kernel.terms[0, 6, 8] / kernel.terms[0, 6, 6] == approx(np.exp(-2 / 1.2**2))
    assert get_kernel(run_subtraction(kernel_radius=2)).field.terms.shape[1:] == (5, 5)
    assert get_kernel(run_subtraction(convolve="new")).convolved == "new"


@pytest.mark.parametrize(("order", "residual"), [(0, 40), (1, 0), (None, 0)])
def test_background_order(run_subtraction, field, order, residual):
    slope = np.arange(280, dtype=np.float32) * np.float32(0.2)
    difference = run_subtraction(
        {"pixels": field.new + slope}, background_order=order
    ).planes.difference
    step = np.median(difference[20:-20, 220:260]) - np.median(difference[20:-20, 20:60])
    assert step == approx(residual, abs=2)


def test_regions_have_separate_kernels(run_subtraction, field):
    signal = field.new - field.sky["new"]
    signal[:, 158:] *= 1.3
    regions = np.s_[0:240, 0:158], np.s_[0:200, 158:280]
    result = run_subtraction({"pixels": signal + 900}, regions=regions)
    sums = [region.match.kernel.mean_sum for region in result.regions]
    assert sums == approx([field.ratio, 1.3 * field.ratio], rel=0.01)
    assert np.all(result.planes.difference[200:, 158:] == FILL)


def test_too_few_stars_fall_back_with_warning(run_subtraction, field):
    warnings = []
    regions = np.s_[0:60, 0:60], np.s_[0:240, 60:160]
    result = run_subtraction(regions=regions, kernel_order=4, warn=warnings.append)
    assert any("region 0 has too few stars" in line for line in warnings)
    assert any("too few for -ko 4" in line for line in warnings)
    assert get_kernel(result).mean_sum == approx(field.ratio, rel=0.005)


def test_star_options_select_fitted_stars(run_subtraction, field):
    listed = field.stars[:6]
    fitted = get_kernel(run_subtraction(listed_stars=listed, find_stars=False)).stars
    assert sorted(map(tuple, fitted)) == sorted(map(tuple, listed))
    assert len(get_kernel(run_subtraction(listed_stars=listed)).stars) == len(field.stars)
    assert len(get_kernel(run_subtraction(cells=(3, 2))).stars) == 6
    assert len(get_kernel(run_subtraction(cells=(3, 2), stars_per_cell=2)).stars) == 12
    result = run_subtraction(template={"kernel_upper": 9000})
    x, y = np.rint(get_kernel(result).stars.T).astype(int)
    assert field.ref[y, x].max() < 9000 < field.ref.max()
    assert not result.planes.mask[INNER].any()


def test_identical_frames_cancel(run_subtraction, field):
    result = run_subtraction({"pixels": field.ref})
    assert get_kernel(result).mean_sum == approx(1, rel=0.005)
    assert np.abs(result.planes.scaled).max() < 1


def test_unequal_shapes_align_at_first_pixel(run_subtraction, field):
    warnings = []
    result = run_subtraction(template={"pixels": field.ref[:200, :220]}, warn=warnings.append)
    assert "differ in size" in warnings[0]
    assert result.planes.difference.shape == field.new.shape
    assert np.all(result.planes.mask[:, 215:] == 0x8000)
    assert measure_flux(result, field) == approx(field.flux, rel=0.03)


def test_table_column_contains_kernel_sum_and_background(run_subtraction, field):
    gaussians = (0.7, 6), (1.5, 4), (3.0, 2)
    result = run_subtraction(gaussians=gaussians, kernel_order=2, background_order=1)
    column = fit_table_column(result, result.regions[0])
    assert len(column) == 298  # the length for HOTPANTS's defaults
    assert column[1] == approx(field.ratio, rel=0.005)
    assert column[2 + 48 * 6] == approx(900 - column[1] * 400, abs=1)


def test_invalid_inputs_raise_data_error(run_subtraction, field):
    for cause, arguments in {
        "do not lie on the same pixels": {"template": {"pixels": np.roll(field.ref, 12, 1)}},
        "lower valid limit masks the sky": {"image": {"pixels": field.new - 900, "lower": 0}},
        "of the difference is masked": {"template": {"lower": 393}},
        "no unmasked star": {"listed_stars": np.array([[900.0, 5]]), "find_stars": False},
        "times the flux ratio": {"gaussians": ((6.0, 0),)},
        "stellar residual fraction": {"gaussians": ((2.4, 0),)},
    }.items():
        with pytest.raises(DataError, match=cause):
            run_subtraction(**arguments)
