import numpy as np
import pytest
from fields import expose_frame, render_gaussians

from dia_tools.align.correlation import correlate_images
from dia_tools.core.transform import Transform
from dia_tools.prepare import prepare

SHAPE = 200, 200


def prepare_faint_field(field_seed, noise_seed, offset=(0, 0)):
    """Return one bright star among 600 of S/N 3, which are below the detection threshold."""
    x, y = np.random.default_rng(field_seed).uniform(-20, 220, (2, 601)) + np.c_[offset].T
    x[0], y[0] = np.add(100, offset)
    flux = np.append(1e5, np.full(600, 420))
    return prepare(expose_frame(render_gaussians(SHAPE, x, y, flux, 3.0), noise_seed))


def test_correlate_images_finds_offset_from_undetected_sources():
    new, ref = prepare_faint_field(0, 1), prepare_faint_field(0, 2, (17, -11))
    transform = correlate_images(new, ref, Transform.identity(SHAPE))
    assert transform(np.array([[100.0, 100]]))[0] == pytest.approx([117, 89], abs=1)


def test_correlate_images_rejects_unrelated_fields_with_one_bright_star_each():
    new, ref = prepare_faint_field(0, 1), prepare_faint_field(1, 2, (17, -11))
    assert correlate_images(new, ref, Transform.identity(SHAPE)) is None
