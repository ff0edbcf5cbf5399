"""The Python names and keyword parameters that the manual of release 0.1.0 shows."""

import inspect
import pkgutil

import pytest

# Name under dia_tools: keyword parameters.
DOCUMENTED_NAMES = {
    "align:align": "",
    "core.frame:Frame": "mask psf gain",
    "core.mask:BAD": "",
    "detect:detect": "",
    "hotpants:Exposure": "",
    "hotpants:Request": "convolve normalise gaussians background_order grid",
    "hotpants:subtract": "",
    "io.frames:read_frame": "",
    "io.simulations:save_frame": "",
    "io.tables:read_table": "",
    "learn.model:classify": "",
    "learn.training:Settings": "algorithm",
    "learn.training:train": "",
    "plot.figures:draw": "",
    "prepare:prepare": "",
    "prepare:psf_of": "",
    "score.matching:match_truth": "",
    "simulate:Config": "seed size rotation cosmic_rays",
    "simulate:simulate_pair": "",
    "stack:Stack": "",
    "subtract:METHODS": "",
    "subtract:Settings": "convolve order kernel_radius",
    "subtract:alard_lupton": "",
    "subtract:bramich": "",
    "subtract:zackay": "",
}


@pytest.mark.parametrize(("name", "keywords"), DOCUMENTED_NAMES.items())
def test_documented_name_resolves_and_accepts_its_keywords(name, keywords):
    value = pkgutil.resolve_name(f"dia_tools.{name}")
    assert not inspect.ismodule(value)  # a submodule can shadow a function of the same name
    if keywords:
        assert set(keywords.split()) <= set(inspect.signature(value).parameters)
