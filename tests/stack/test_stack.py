import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from astropy.io import fits

from benchmarks.lightcurves import measure_depth_gain, simulate_exposures
from dia_tools.core import mask as bits
from dia_tools.core.errors import DataError
from dia_tools.core.frame import Frame, Metadata
from dia_tools.io.frames import read_frame
from dia_tools.io.scratch import open_scratch_file
from dia_tools.io.simulations import save_frame
from dia_tools.numerics.stamps import cut_stamps
from dia_tools.prepare import prepare
from dia_tools.simulate import Config
from dia_tools.stack import combine_frames, register_frames

CONFIG = Config(seed=4, size=301, height=277, brightest_star=14)
SEEING = 1.5, 3.0, 3.2, 2.9, 1.7


def align_frames(frames, *store):
    return list(register_frames([lambda frame=frame: frame for frame in frames], *store))


def compute_pulls(pixels, frame):
    """Return (`pixels` - `frame`) / σ without its median, since the sky levels differ."""
    return (pixels - frame.pixels - np.nanmedian(pixels - frame.pixels)) / frame.sigma


@pytest.fixture(scope="module")
def frames():
    meta = Metadata(gain=1.0, saturation=60000.0, exposure=120.0, zero_point=27.0)
    results = simulate_exposures([replace(CONFIG, ref_seeing=seeing) for seeing in SEEING])
    return [replace(frame, meta=replace(meta, mjd=60000.0 + n)) for n, frame in enumerate(results)]


@pytest.fixture(scope="module")
def aligned(frames):
    return align_frames(frames)


def test_rejection_preserves_star_cores_at_twofold_seeing(aligned):
    x, y = aligned[0].stars[:40].T
    clipped, unclipped = (
        combine_frames(aligned, reject=reject).frame.pixels for reject in (True, False)
    )
    assert np.array_equal(cut_stamps(clipped, x, y, 3), cut_stamps(unclipped, x, y, 3))
    assert [frame.scale for frame in aligned] == pytest.approx([1] * 5, abs=0.015)


@pytest.mark.parametrize("count", [2, 5])
def test_trails_and_soft_cosmic_rays_are_rejected(frames, aligned, count):
    y, x = np.indices(CONFIG.shape)
    extra = 300 * np.exp(-((y - 0.6 * x - 20) ** 2) / 4)
    extra += 3000 * np.exp(-((x - 60) ** 2 + (y - 200) ** 2) / 3)
    contaminated = [
        replace(frames[0], pixels=frames[0].pixels + extra.astype("f4")),
        *frames[1:count],
    ]
    contaminated, clean = align_frames(contaminated), combine_frames(aligned[:count]).frame
    is_trail = extra > 150
    unclipped, rejected = (
        combine_frames(contaminated, reject=reject).frame for reject in (False, True)
    )
    assert np.median(compute_pulls(unclipped.pixels, clean)[is_trail]) > 5
    assert abs(np.median(compute_pulls(clean.pixels, rejected)[is_trail])) < 0.3
    weights = np.array([frame.weight for frame in aligned[:count]])
    expected = np.linalg.norm(weights[1:] / weights[1:].sum()) / np.linalg.norm(
        weights / weights.sum()
    )
    ratio = np.median(rejected.sigma[is_trail] / clean.sigma[is_trail])
    assert ratio == pytest.approx(expected, rel=0.02)
    assert abs(rejected.pixels[200, 60] - clean.pixels[200, 60]) < 4 * rejected.sigma[200, 60]


@pytest.mark.parametrize(
    "first, others", [(1.0, 2.0**-7), (2.0**-66, 2.0**-64), (2.0**30, 2.0**33)]
)
def test_stack_has_units_of_first_frame(frames, aligned, first, others):
    scaled = [
        Frame(frame.pixels * np.float32(factor), Metadata(gain=1 / factor))
        for frame, factor in zip(frames[:3], (first, others, others), strict=True)
    ]
    stack, expected = combine_frames(align_frames(scaled)).frame, combine_frames(aligned[:3]).frame
    assert np.percentile(np.abs(compute_pulls(stack.pixels / first, expected)), 99) < 0.05
    assert stack.meta.gain * first == pytest.approx(expected.meta.gain, rel=0.01)


def test_metadata_and_noise_describe_stack(aligned):
    stack = combine_frames(aligned)
    frame, weights = stack.frame, np.array([member.weight for member in stack.members])
    assert frame.meta.exposure == 600
    assert frame.meta.mjd == pytest.approx(60000 + weights @ np.arange(5), abs=1e-6)
    assert frame.meta.gain == pytest.approx(1 / np.sum(weights**2), rel=0.02)
    assert frame.meta.zero_point == pytest.approx(27, abs=0.01)
    sky = np.median(frame.pixels)
    x, y = np.rint(aligned[0].stars[0]).astype(int)
    # Photon noise at the effective gain, plus 5 electrons of read noise.
    for level, sigma in ((sky, np.median(frame.sigma)), (frame.pixels[y, x], frame.sigma[y, x])):
        assert sigma == pytest.approx(np.sqrt((level + 25) / frame.meta.gain), rel=0.15)
    assert prepare(frame).gain == np.inf  # SIGMA includes the source noise


def test_saturation_is_kept_and_masks_are_filled_from_other_frames(frames, aligned):
    x, y = np.rint(aligned[0].stars[0]).astype(int)
    level = 0.6 * float(frames[0].pixels[y, x])
    mask = np.zeros(CONFIG.shape, np.uint8)
    mask[100:130, 100:130] = bits.BAD
    first = replace(frames[0], pixels=np.minimum(frames[0].pixels, level), saturation=level)
    first.pixels[mask > 0] = 0
    results = align_frames([replace(first, mask=mask), *frames[1:3]])
    stack, others = combine_frames(results).frame, combine_frames(results[1:]).frame
    assert stack.mask[y, x] == bits.SATURATED
    assert stack.meta.saturation == pytest.approx(level, rel=0.01)
    assert not stack.mask[mask > 0].any()
    assert np.abs(compute_pulls(stack.pixels, others))[mask > 0].mean() < 0.2
    assert combine_frames(results[:1]).frame.mask[115, 115] == bits.NO_DATA


def test_memory_is_independent_of_frame_count(frames):
    def measure_memory(count):
        tracemalloc.start()
        with open_scratch_file() as store:
            aligned = align_frames(frames[:count], store)
            byte_count = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert len(aligned) == count
        return byte_count

    assert (measure_memory(5) - measure_memory(2)) / 3 < 0.1 * frames[0].pixels.nbytes


@pytest.mark.usefixtures("fork_benchmark_commands")
def test_depth_scales_with_square_root_of_count(tmp_path):
    gain, pull = measure_depth_gain(tmp_path, 3, size=400)
    assert gain >= 0.9 * 3**0.5
    assert pull == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("order", [(4, 3, 2, 1, 0), (2, 0, 4, 1, 3)])
def test_scales_and_weights_are_independent_of_order(frames, aligned, order):
    permuted = align_frames([frames[index] for index in order])
    stacks = combine_frames(aligned, best=3), combine_frames(permuted, best=3)
    expected, actual = ({round(m.fwhm, 1): m.weight for m in s.members} for s in stacks)
    assert actual == pytest.approx(expected, rel=0.01)
    scales = np.array([frame.scale for frame in permuted]) * aligned[order[0]].scale
    # Each grid covers different stars, and a flux ratio has a standard error of about 0.002.
    assert scales == pytest.approx([aligned[index].scale for index in order], abs=0.006)


def corrupt_frame(frame, defect):
    rng, (height, width) = np.random.default_rng(0), frame.pixels.shape
    noise = prepare(frame).noise.median
    pixels = {
        "stripes": frame.pixels + rng.normal(0, 30 * noise, (height, 1)),
        "clouds": frame.pixels + rng.normal(0, 40 * noise, (height, width)),
        "blank": np.zeros((height, width)),
        "other field": next(simulate_exposures([replace(CONFIG, seed=9)])).pixels,
    }[defect]
    return replace(frame, pixels=pixels)


@pytest.mark.parametrize("defect", ["stripes", "clouds", "blank", "other field"])
def test_corrupt_first_frame_does_not_degrade_stack(frames, aligned, defect):
    frames, aligned = frames[:4], aligned[:4]
    first, *others = align_frames([corrupt_frame(frames[0], defect), *frames[1:]])
    assert not any(isinstance(frame, DataError) for frame in others)
    assert [frame.scale / others[0].scale for frame in others] == pytest.approx([1] * 3, abs=0.015)
    stack = combine_frames(others if isinstance(first, DataError) else [first, *others]).frame
    # The S/N of the bright stars depends on neither the grid nor the flux unit.
    actual, expected = (
        np.median(prepare(frame).sources.snr[:15])
        for frame in (stack, combine_frames(aligned[1:]).frame)
    )
    assert actual > 0.9 * expected


def test_best_prefers_full_coverage_to_deep_partial_frames(frames):
    partial_frames = [replace(frames[n], pixels=frames[n].pixels[:, :70]) for n in (0, 4)]
    stack = combine_frames(align_frames([*frames[1:4], *partial_frames]), best=2)
    assert all(member.fwhm > 3 for member in stack.members)
    assert np.mean(stack.frame.mask & bits.NO_DATA > 0) < 0.05


def test_command_selects_frames_and_reports_errors(frames, shell, tmp_path):
    shell = partial(shell, forked=True)
    for n, frame in enumerate(frames):
        save_frame(tmp_path / f"{n}.fits", frame)
    fits.writeto(tmp_path / "blank.fits", np.zeros((64, 64), "f4"))
    shell("dia-stack 0.fits 1.fits 4.fits --best 2 --threads 1 -o stack.fits")
    history = str(fits.getheader(tmp_path / "stack.fits")["HISTORY"])
    assert [line.split("-")[0] for line in history.splitlines() if " scale=" in line] == ["0", "4"]
    assert read_frame(str(tmp_path / "stack.fits")).sigma.shape == CONFIG.shape
    assert "0.fits is one of the 2 frames" in shell("dia-align stack.fits 0.fits -o p.fits").stderr
    assert not shell("dia-align stack.fits 1.fits -o p.fits").stderr
    shell("dia-stack 0.fits 1.fits 4.fits --best 2 --threads 3 | cmp - stack.fits")

    assert "blank.fits" in shell("dia-stack 0.fits blank.fits -o no.fits", status=3).stderr
    assert (
        "left out blank" in shell("dia-stack blank.fits 0.fits 1.fits --skip-bad -o s.fits").stderr
    )
    assert "same exposure" in shell("dia-stack 0.fits - -o no.fits <0.fits", status=1).stderr
    assert (
        "once for each"
        in shell("dia-stack 0.fits 1.fits 2.fits --gain 1 --gain 2", status=2).stderr
    )
    assert "standard input" in shell("dia-stack 0.fits 1.fits --mask -", status=2).stderr
    assert not (tmp_path / "no.fits").exists()
