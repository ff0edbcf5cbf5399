import dataclasses
import shutil

import numpy as np
import pytest
from selenium import webdriver

from dia_tools.core.difference import Difference, Quality
from dia_tools.core.frame import Metadata
from dia_tools.core.kernel import KernelField
from dia_tools.core.mesh import Mesh
from dia_tools.io.bundles import write_difference
from dia_tools.numerics.stamps import make_gaussian


@pytest.fixture(scope="session")
def write_diff():
    """Return a function that writes a difference with a transient at (41, 31).

    A constant star lies 8 px above the transient.
    """

    def write_file(path, image_id, filter="r"):
        new, ref = np.random.default_rng(0).normal(0, 1, (2, 64, 96)).astype(np.float32)
        psf = make_gaussian(7, 1.5)
        for plane in (new, ref):
            plane[31:46, 33:48] += 400 * psf
        new[23:38, 33:48] += 1000 * psf
        ones = np.ones_like(new)
        statistics = {field.name: 1 for field in dataclasses.fields(Quality)}
        quality = Quality(**statistics | {"fwhm": 3.5, "masked_fraction": 0.02, "convolved": "ref"})
        meta = Metadata(image_id=image_id, mjd=60000.5, filter=filter, zero_point=25.0)
        planes = new - ref, 2 * ones, np.zeros(new.shape, np.uint8), (new - ref) / 2**0.5, ones
        psfs = KernelField(psf[None], (64, 96))
        difference = Difference(
            *planes,
            psfs,
            new + 100,
            ref,
            "zackay",
            meta,
            "ref",
            quality,
            None,
            psfs,
            psfs,
            Mesh(np.ones((1, 1)), new.shape),
        )
        with path.open("wb") as output_stream:
            write_difference(output_stream, difference, "test")

    return write_file


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "disable-gpu"):
        options.add_argument(f"--{flag}")
    options.add_argument("--window-size=1400,900")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")  # offline
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def browser(chromium, tmp_path):
    """Yield Chromium with downloads in `tmp_path`, then assert that the page logged no error."""
    download_behavior = {"behavior": "allow", "downloadPath": str(tmp_path)}
    chromium.execute_cdp_cmd("Browser.setDownloadBehavior", download_behavior)
    yield chromium
    assert chromium.get_log("browser") == []
