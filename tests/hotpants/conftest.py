import pickle
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import pytest
from astropy.io import fits

from dia_tools.core.frame import Frame, Metadata
from dia_tools.hotpants import Exposure, Request, subtract
from dia_tools.hotpants.inputs import prepare_pair

SHAPE = 240, 280
RATIO, GAIN, READ_NOISE = 0.8, 2.0, 6.0
SKY = {"new": 900.0, "ref": 400.0}
SIGMA = {"new": 1.7, "ref": 1.2}


@lru_cache(maxsize=4)
def prepare_pickled_pair(pickled_arguments):
    return prepare_pair(*pickle.loads(pickled_arguments))


@pytest.fixture(autouse=True)
def cache_prepared_pairs(monkeypatch):
    """Prepare equal inputs once, since most tests differ only in the options of later steps."""
    monkeypatch.setattr(
        "dia_tools.hotpants.subtraction.prepare_pair",
        lambda *arguments: prepare_pickled_pair(pickle.dumps(arguments)),
    )


def render_star(x, y, sigma):
    y_profile, x_profile = (
        np.exp(-((np.arange(length) - center) ** 2) / (2 * sigma**2))
        for length, center in zip(SHAPE, (y, x), strict=True)
    )
    return np.outer(y_profile, x_profile) / (2 * np.pi * sigma**2)


@pytest.fixture(scope="session")
def field():
    """Gaussian stars on a jittered grid, and one new source between them. The matching kernel is
    a Gaussian of σ² = 1.7² - 1.2² that sums to RATIO."""
    rng = np.random.default_rng(9)
    stars = np.array([(x, y) for x in range(35, 250, 35) for y in range(35, 210, 34)], float)
    stars += rng.uniform(-3, 3, stars.shape)
    fluxes = rng.uniform(2e4, 1.5e5, len(stars))
    transient, flux = (122, 120), 4e4
    frames = {}
    for name, scale in (("new", RATIO), ("ref", 1)):
        signal = sum(
            f * render_star(x, y, SIGMA[name]) for (x, y), f in zip(stars, fluxes, strict=True)
        )
        signal = (
            SKY[name]
            + scale * signal
            + (name == "new") * flux * render_star(*transient, SIGMA[name])
        )
        electrons = rng.poisson(signal * GAIN) + rng.normal(0, READ_NOISE, SHAPE)
        frames[name] = (electrons / GAIN).astype(np.float32)
    kernel_power = 1 / (4 * np.pi * (SIGMA["new"] ** 2 - SIGMA["ref"] ** 2))
    variance = {name: sky / GAIN + (READ_NOISE / GAIN) ** 2 for name, sky in SKY.items()}
    return SimpleNamespace(
        **frames,
        stars=stars,
        fluxes=fluxes,
        transient=transient,
        flux=flux,
        ratio=RATIO,
        sky=SKY,
        variance=variance,
        noise=np.sqrt(variance["new"] + RATIO**2 * kernel_power * variance["ref"]),
    )


@pytest.fixture
def write_files(field, tmp_path):
    """write_files(name=pixels, ...) writes NAME.fits, in addition to new and ref."""

    def write_planes(**planes):
        for name, values in planes.items():
            header = fits.Header({"OBSERVER": name, "REG0": "[0:139,0:239]"})
            fits.writeto(tmp_path / f"{name}.fits", values, header, overwrite=True)

    write_planes(new=field.new, ref=field.ref)
    return write_planes


@pytest.fixture(scope="session")
def run_subtraction(field):
    """Takes image and template (dicts of `Exposure` fields or `pixels`) and `Request` fields."""

    def make_exposure(name, pixels=None, **options):
        frame = Frame(getattr(field, name) if pixels is None else pixels, Metadata(name))
        return Exposure(frame, **{"gain": GAIN, "read_noise": READ_NOISE, **options})

    def run_subtraction(image=None, template=None, warn=lambda _: None, **request):
        exposures = make_exposure("new", **image or {}), make_exposure("ref", **template or {})
        return subtract(*exposures, Request(**{"normalise": "i", **request}), warn)

    return run_subtraction
