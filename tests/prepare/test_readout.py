import numpy as np
import pytest
from fields import SKY
from prepare.star_frames import SHAPE, SIZE, make_star_frame, render_stars

from dia_tools.core.frame import Frame
from dia_tools.core.mesh import Mesh
from dia_tools.prepare import prepare
from dia_tools.prepare.readout import remove_readout_offsets


def compute_residual_pattern(pattern):
    """Return the part of the additive `pattern` that remains in the sky-subtracted image."""
    frame = make_star_frame(count=60)
    image = prepare(Frame(frame.pixels + pattern))
    assert np.mean(image.mask != 0) < 1e-4
    return image.pixels - image.sky.over() - (frame.pixels - SKY)


@pytest.mark.parametrize(
    ("levels", "heights", "widths"),
    [
        ([[0, 90], [-60, 150]], [200, 200], [200, 200]),
        ([[0, 150], [10, -200]], [197, 203], [198, 202]),
        ([[0, 90, 30, -50], [-60, 150, 40, 0]], [200, 200], [100] * 4),
    ],
    ids=["quadrants", "off center", "eight"],
)
def test_prepare_amplifier_offsets_are_removed(levels, heights, widths):
    offsets = np.repeat(np.repeat(levels, heights, axis=0), widths, axis=1)
    # A step is the median of 200 differences of 6-line means, with σ = 2 after detrending; the
    # sky mesh has a similar error.
    assert np.abs(compute_residual_pattern(offsets)).max() < 10


@pytest.mark.parametrize("shape", [(SIZE, 1), (1, SIZE)], ids=["rows", "columns"])
def test_prepare_banding_is_removed(shape):
    offsets = np.random.default_rng(0).normal(0, 20, shape)
    # The mean of one line has σ = 30 / √400 = 1.5; the sky mesh adds about as much.
    assert compute_residual_pattern(offsets).std() < 3


def test_prepare_horizontal_trail_is_not_removed_as_step():
    profile = 60 * np.exp(-(((np.arange(SIZE) - 200) / 6) ** 2) / 2)
    counts = render_stars(count=60) + SKY + np.broadcast_to(profile[:, None], SHAPE)
    frame = Frame(np.random.default_rng(2).poisson(counts))
    np.testing.assert_array_equal(prepare(frame).pixels, frame.pixels)


def test_prepare_central_galaxy_is_not_removed_as_banding():
    radius = np.hypot(*(np.indices(SHAPE) - SIZE / 2))
    frame = Frame(np.random.default_rng(2).poisson(SKY + 1e5 * np.exp(-radius / 40)))
    np.testing.assert_array_equal(prepare(frame).pixels, frame.pixels)


@pytest.mark.parametrize("count", [1, 4, 6])
def test_remove_readout_offsets_keeps_level_next_to_dark_lines(count):
    pixels = make_star_frame(count=60).pixels
    pixels[100 : 100 + count] -= 400
    sky = Mesh(np.full((1, 1), SKY), SHAPE)
    assert not remove_readout_offsets(pixels, np.zeros(SHAPE, np.uint8), sky, 30.0)
