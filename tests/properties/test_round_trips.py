"""Frames, pairs and differences are unchanged by a write followed by a read."""

import io
import math
from dataclasses import astuple, replace

import numpy as np
import pytest
from harness.fixtures import FAST_SETTINGS, CommandRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dia_tools.align.files import read_pair, write_pair
from dia_tools.core.frame import Frame, Metadata
from dia_tools.io.bundles import read_difference, write_difference
from dia_tools.io.frames import read_frame, write_frame
from dia_tools.subtract import METHODS

special_texts = st.text(st.sampled_from("'&\\ /aé星\n\udce9"), max_size=150) | st.text(max_size=90)
texts = special_texts.map(lambda text: f"<{text}>")  # FITS drops the spaces at a string's end
positive_floats = st.none() | st.floats(1e-25, 1e25)
metadata = st.builds(
    Metadata,
    image_id=texts,
    mjd=st.none() | st.floats(2e4, 9e4),
    exposure=st.none() | st.floats(1e-3, 1e5),
    filter=st.sampled_from(["", "r", "H-alpha 'wide'"]),
    zero_point=st.none() | st.floats(1, 80) | st.floats(-40, -1),
    gain=positive_floats,
    saturation=positive_floats,
    history=st.lists(texts, max_size=2).map(tuple),
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("round_trip")


def write_and_read(directory, write, read, value, history):
    write(stream := io.BytesIO(), value, history)
    (directory / "a.fits").unlink(missing_ok=True)  # an earlier result may still map it
    (directory / "a.fits").write_bytes(stream.getvalue())
    CommandRunner(None, directory).verify_fits("a.fits")
    return read(str(directory / "a.fits"))


def assert_same_metadata(actual, meta, history):
    assert (actual.image_id, actual.filter) == (meta.image_id, meta.filter)
    assert actual.history == (*meta.history, history)
    for name in ("mjd", "exposure", "zero_point", "gain", "saturation"):
        value = getattr(meta, name)
        assert getattr(actual, name) == (value and pytest.approx(value, rel=1e-13))


@settings(FAST_SETTINGS, max_examples=40)
@given(data=st.data(), meta=metadata, history=texts)
def test_read_frame_inverts_write_frame(directory, data, meta, history):
    shape = data.draw(st.tuples(st.integers(1, 9), st.integers(1, 9)))
    pixels = data.draw(arrays(st.sampled_from([np.float32, np.uint16]), shape))
    mask = data.draw(st.none() | arrays(np.uint8, shape))
    sigma = data.draw(st.none() | arrays(np.float32, shape, elements=st.floats(0.5, 8, width=32)))
    actual = write_and_read(
        directory, write_frame, read_frame, Frame(pixels, meta, mask, sigma), history
    )
    np.testing.assert_equal((actual.pixels, actual.mask, actual.sigma), (pixels, mask, sigma))
    assert_same_metadata(actual.meta, meta, history)


@settings(FAST_SETTINGS, max_examples=8)
@given(meta=metadata, history=texts, gain=st.floats(1e-12, 1e25) | st.just(math.inf))
def test_read_pair_inverts_write_pair(directory, stages, meta, history, gain):
    pair = read_pair(str(stages / "pair.fits"))
    pair = replace(pair, new=replace(pair.new, meta=meta, gain=gain))
    actual = write_and_read(directory, write_pair, read_pair, pair, history)
    assert_same_metadata(actual.new.meta, meta, history)
    assert (actual.registration, actual.ref.meta.image_id) == (
        pair.registration,
        pair.ref.meta.image_id,
    )
    np.testing.assert_allclose(actual.sources, pair.sources, 1e-12)
    for actual_image, expected_image in ((actual.new, pair.new), (actual.ref, pair.ref)):
        np.testing.assert_equal(
            *(
                (image.pixels, image.mask, image.sigma, image.sky.values)
                for image in (actual_image, expected_image)
            )
        )
        np.testing.assert_equal(actual_image.noise.values, expected_image.noise.values)
        np.testing.assert_allclose(
            *(
                (image.gain, image.saturation, image.fwhm)
                for image in (actual_image, expected_image)
            ),
            1e-13,
        )


@pytest.fixture(scope="module", params=sorted(METHODS))
def difference(request, stages):
    return METHODS[request.param](read_pair(str(stages / "pair.fits")))


@settings(FAST_SETTINGS, max_examples=4)
@given(meta=metadata, history=texts, ref_id=texts, chi2=st.sampled_from([1.25, math.nan]))
def test_read_difference_inverts_write_difference(
    directory, difference, meta, history, ref_id, chi2
):
    quality = replace(difference.quality, star_chi2=chi2)
    written = replace(difference, meta=meta, ref_id=ref_id, quality=quality)
    actual = write_and_read(directory, write_difference, read_difference, written, history)
    assert_same_metadata(actual.meta, meta, history)
    assert (actual.ref_id, actual.method) == (ref_id, written.method)
    *statistics, convolved = astuple(quality)
    assert astuple(actual.quality)[:-1] == pytest.approx(tuple(statistics), rel=1e-6, nan_ok=True)
    assert actual.quality.convolved == convolved
    for name in ("pixels", "variance", "mask", "score", "flux_error", "science", "reference"):
        np.testing.assert_equal(getattr(actual, name), getattr(written, name))
    np.testing.assert_allclose(actual.psf.terms, written.psf.terms, 1e-6, 1e-12)
    assert (actual.kernel is None) == (written.method == "zackay")
    if actual.kernel:
        np.testing.assert_allclose(actual.kernel.terms, written.kernel.terms, 1e-6, 1e-12)
