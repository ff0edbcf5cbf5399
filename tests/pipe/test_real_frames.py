"""Known results on real frames, under each method. Positions are 1-based."""

from functools import cache

import numpy as np
import pytest
from astropy.io import fits
from fields import select_near
from harness.fixtures import CommandRunner

from benchmarks import pairs
from dia_tools.align import align
from dia_tools.core import mask as bits
from dia_tools.core.errors import DiaWarning
from dia_tools.detect import detect
from dia_tools.io.frames import FrameOptions, read_frame
from dia_tools.io.tables import read_table
from dia_tools.prepare import prepare
from dia_tools.subtract import DEFAULT_METHOD, METHODS

parametrize_methods = pytest.mark.parametrize("method", METHODS)
UVOT = "uvot/sw00011106003uuu_sk.img.gz"
PANOPTES = "panoptes/solved.fits.fz", "panoptes/unsolved.fits.gz"


@pytest.fixture(scope="module")
def run_pipe(data, launcher, tmp_path_factory):
    """run_pipe(ref, new, method) returns the classified candidates and the difference's header."""
    data_runner = CommandRunner(launcher, data)
    path = tmp_path_factory.mktemp("real_frames") / "classified.csv"

    @cache
    def run_align(ref, new):
        return data_runner.run(f"dia-align {ref} {new}")

    def run_stages(ref, new, method):
        output = data_runner.run(f"dia-subtract --method {method}", run_align(ref, new))
        header = fits.HDUList.fromstring(output)[0].header
        for command in ("dia-detect", "dia-features", "dia-classify"):
            output = data_runner.run(command, output)
        path.write_bytes(output)
        return read_table(path), header

    return run_stages


def read_matching_frame(data, pattern, **plane_patterns):
    paths = {role: str(next(data.glob(glob))) for role, glob in plane_patterns.items()}
    return read_frame(str(next(data.glob(pattern))), FrameOptions(**paths))


@cache
def align_matching_frames(data, pattern, ref, new, **plane_patterns):
    """Return the aligned pair of the files that match `pattern` formatted with `ref` and `new`."""
    frames = []
    for name in (ref, new):
        planes = {role: glob.format(name) for role, glob in plane_patterns.items()}
        frames.append(read_matching_frame(data, pattern.format(name), **planes))
    return align(*frames)


@cache
def align_test_pairs(data):
    cases = (pairs.read_test_pair(data, name) for name in pairs.PAIR_NAMES)
    return [(align(ref, new), truth) for ref, new, truth in cases]


@parametrize_methods
def test_subtract_six_pairs_meets_artifact_recall_and_flux_limits(data, method):
    metrics = [
        pairs.evaluate_difference(METHODS[method](pair), truth)
        for pair, truth in align_test_pairs(data)
    ]
    # Includes those near saturation and edges, which only the mask error term suppresses.
    assert sum(m.artifacts_anywhere for m in metrics) <= (17 if method == DEFAULT_METHOD else 20)
    assert sum(m.detected_count for m in metrics) >= 0.97 * sum(m.expected_count for m in metrics)
    assert all(abs(m.bias) < 0.02 and m.unmasked_fraction > 0.985 for m in metrics)
    assert 0.85 < np.std(np.hstack([m.pulls for m in metrics])) < 1.15


@parametrize_methods
@pytest.mark.parametrize(
    ("pattern", "ref", "new", "position", "flux"),
    [
        # The event has 142,000 counts on the reference's scale, and the flux ratio is 0.78.
        ("microlens/AKB13475I{}.fits", "0173", "0096", (279.8, 223.9), 111_000),
        ("decam_transient/DEC-OBS{}.mini.fits", "18a", "04e", (129.7, 128.6), 7000),
    ],
    ids=["microlens", "decam_transient"],
)
def test_pipe_known_source_is_real(run_pipe, method, pattern, ref, new, position, flux):
    candidates, _ = run_pipe(pattern.format(ref), pattern.format(new), method)
    row = select_near(candidates, *np.subtract(position, 1), radius=1)
    assert list(row["is_real"]) == [1]
    assert row["flux"][0] == pytest.approx(flux, rel=0.15)


@parametrize_methods
@pytest.mark.parametrize(
    ("ref", "new", "max_masked_fraction"),
    [
        ("galex/hips_nuv.fits", "galex/ais_nuv.fits", 0.07),
        # Zero counts are data; the fractions of zero padding are 0.53 and 0.39.
        (f"{UVOT}[1]", f"{UVOT}[3]", 0.54),
        (f"{UVOT}[2]", f"{UVOT}[4]", 0.41),
    ],
    ids=["galex", "uvot short", "uvot long"],
)
def test_pipe_photon_counting_frames_have_no_real_candidate(
    run_pipe, method, ref, new, max_masked_fraction
):
    candidates, header = run_pipe(ref, new, method)
    # Poisson noise has a longer tail than the Gaussian that the threshold of 5σ assumes.
    assert np.all(np.abs(candidates["snr"]) < 5.5) and not candidates["is_real"].any()
    assert header["MASKFRAC"] < max_masked_fraction
    assert header["FLUXRAT"] == pytest.approx(1, abs=0.1)


@parametrize_methods
def test_pipe_undeclared_overscan_has_no_candidate(run_pipe, method):
    candidates, header = run_pipe("wasp19/wasp19-000.fits.gz", "wasp19/wasp19-009.fits.gz", method)
    assert not np.any(candidates["x"] + 1 > 998.5) and not np.any(candidates["y"] + 1 < 1.5)
    assert not candidates["is_real"].any()
    assert header["FLUXRAT"] == pytest.approx(4.9, rel=0.03) and header["MASKFRAC"] < 0.05


@pytest.mark.parametrize("name", ["000", "009"])  # with skies 2σ and 6σ above the overscan
def test_prepare_masks_overscan_and_first_row_of_each_frame(data, name):
    mask = prepare(read_matching_frame(data, f"wasp19/*{name}*")).mask
    assert np.all(mask[0] & (bits.NO_DATA | bits.BAD)) and np.all(mask[:, 999:] & bits.NO_DATA)
    assert not np.any(mask[1:, :995] & bits.NO_DATA)


@pytest.mark.parametrize("names", [PANOPTES, PANOPTES[::-1]], ids=["ref", "new"])
def test_align_one_color_mosaic_with_wcs_gives_sky_positions(data, names):
    pair = align_matching_frames(data, "{}", *names)
    solved_wcs = read_matching_frame(data, PANOPTES[0]).meta.wcs
    position = np.array([[350.0, 350.0]])
    solved_position = pair.transform(position) if names == PANOPTES else position
    actual, expected = pair.new.meta.wcs.to_sky(*position.T), solved_wcs.to_sky(*solved_position.T)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1 / 3600)  # 0.1 px


@parametrize_methods
@pytest.mark.parametrize("names", [PANOPTES, PANOPTES[::-1]], ids=["ref", "new"])
def test_pipe_undersampled_color_mosaic_has_no_probable_candidate(run_pipe, names, method):
    candidates, _ = run_pipe(*names, method)
    assert np.isfinite(candidates["ra"]).all()
    # Known defect: aliasing leaves one 6σ residual at p_real 0.75, and at 0.81 under zackay.
    assert candidates["p_real"].max() < (0.85 if method == "zackay" else 0.8)


@parametrize_methods
def test_detect_noirlab_north_has_no_candidate(data, method):
    pair = align_matching_frames(
        data, "noirlab_north/*{}*ooi*", "160311", "160313", mask="noirlab_north/*{}*ood*"
    )
    with pytest.warns(DiaWarning, match="determine the flux ratio"):
        assert len(detect(METHODS[method](pair))) == 0


@parametrize_methods
def test_detect_toros_has_few_candidates(data, method):
    assert len(detect(METHODS[method](align_matching_frames(data, "toros/*{}.fit", 4, 5)))) <= 8


@parametrize_methods
def test_detect_decam_planes_finds_only_the_variable(data, method):
    planes = {"weight": "decam_planes/*{}*oow*", "mask": "decam_planes/*{}*ood*"}
    pair = align_matching_frames(data, "decam_planes/*{}*ooi*", "170316", "150411", **planes)
    candidates = detect(METHODS[method](pair))
    assert len(candidates) == len(select_near(candidates, 185 - 1, 28 - 1)) == 1


@parametrize_methods
@pytest.mark.filterwarnings("ignore:.*its WCS is 1")  # the surveys disagree by 0.4″
def test_subtract_mirrored_surveys_cancels_galaxy(data, method):
    pair = align_matching_frames(data, "galaxy_surveys/{}*", "DES", "PS1")
    assert pair.registration.origin == "WCS"
    candidates = detect(METHODS[method](pair))
    # The surveys differ at 5σ in one faint outer arm.
    assert len(candidates) == len(select_near(candidates, 207 - 1, 181 - 1))
    assert np.all(candidates["snr"] < 5.5)


def test_align_corrects_wcs_offset_of_arcminutes(data):
    ref, new = (read_matching_frame(data, f"galaxy_surveys/{name}*") for name in ("DES", "SDSS"))
    with pytest.warns(DiaWarning, match="its WCS is"):
        transform = align(ref, new).transform
    core = np.unravel_index(np.argmax(new.pixels[110:130, 110:130]), (20, 20))[::-1]
    np.testing.assert_allclose(transform(np.add([core], 110.0)), [[121.5, 125.4]], atol=2)


@parametrize_methods
def test_detect_jwst_finds_two_fading_sources(data, method):
    planes = {"sigma": "jwst/{}.noise.fits", "psf": "jwst/{}.psf.fits"}
    pair = align_matching_frames(data, "jwst/{}.fits", "ref", "new", **planes)
    candidates = detect(METHODS[method](pair))
    for x, y in ((733, 257), (236, 648)):
        assert list(select_near(candidates, x - 1, y - 1)["sign"]) == [-1]
