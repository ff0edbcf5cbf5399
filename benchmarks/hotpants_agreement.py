"""Comparison of dia-hotpants with the HOTPANTS on PATH, on the six test pairs.

DIA_TEST_DATA=... python -m benchmarks.hotpants_agreement [--write tests/hotpants/expected.json]
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import cv2
import numpy as np
from astropy.io import fits

from benchmarks.pipe import BIN
from dia_tools.numerics.robust import compute_mad_sigma
from dia_tools.numerics.sources import find_local_maxima
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, cut_stamps, make_radii

# The FWHM of each pair's broader frame, in pixels, for the filter and the aperture.
PAIRS = {
    "base": 3.5,
    "sharp": 3.5,
    "crowded": 3.5,
    "undersampled": 1.8,
    "varying": 3.5,
    "toros_injected": 3.0,
}
MODES = ["-n t", "-c t -n t", "-c t -n i", "-c t -n u", "-c i -n t", "-c i -n i", "-c i -n u"]
UPPER_LIMIT = 55000
MIN_BRIGHT_SNR = 30  # ideal S/N


def build_arguments(pair, mode):
    arguments = ["-inim", pair / "new.fits", "-tmplim", pair / "ref.fits", "-outim", "diff.fits"]
    for letter, name in (("i", "new.fits"), ("t", "ref.fits")):
        header = fits.getheader(pair / name)
        arguments += [f"-{letter}u", UPPER_LIMIT, f"-{letter}g", header["GAIN"]]
        arguments += [f"-{letter}r", header["RDNOISE"]]
    # -nim, since HOTPANTS's -oni file inherits the BZERO of a 16-bit image.
    return [*map(str, arguments), "-nim", "-v", "0", *mode.split()]


def measure_outputs(program, pair, mode):
    """Return the metrics and the noise image of one run of `program`."""
    with tempfile.TemporaryDirectory() as directory:
        process = subprocess.run(
            [program, *build_arguments(pair, mode)], cwd=directory, capture_output=True
        )
        if process.returncode:
            raise RuntimeError(process.stderr.decode()[-500:])
        difference, header = fits.getdata(Path(directory, "diff.fits"), header=True, memmap=False)
        noise = fits.getdata(Path(directory, "diff.fits"), 1, memmap=False)
    difference = difference.astype(np.float32)
    truth = np.genfromtxt(pair / "truth.csv", delimiter=",", names=True)
    ratios = measure_flux_ratios(difference, truth, PAIRS[pair.name])
    metrics = {
        "convolved": header["CONVOL00"],
        "ksum": float(header["KSUM00"]),
        "flux": round(float(np.median(ratios)), 4),
        "flux_error": round(float(compute_mad_sigma(ratios) * np.sqrt(np.pi / 2 / len(ratios))), 4),
        "noise": round(float(np.median(noise[noise > 0])), 3),
        "scatter": round(float(compute_mad_sigma(difference[noise > 0][::7])), 3),
        "artifacts": count_artifacts(difference, pair, truth),
    }
    return metrics, noise


def measure_flux_ratios(difference, truth, fwhm):
    """Return the measured / true flux of the bright injections, within two FWHM."""
    truth = truth[(truth["snr_ideal"] > MIN_BRIGHT_SNR) & (truth["saturated"] == 0)]
    radius = round(4 * fwhm)
    stamps = cut_stamps(difference, truth["x"] - 1, truth["y"] - 1, radius)
    aperture = make_radii(radius) <= 2 * fwhm
    level = stamps[:, make_radii(radius) > 3 * fwhm].mean(axis=1)
    flux = stamps[:, aperture].sum(axis=1) - level * aperture.sum()
    return flux / truth["flux"]


def count_artifacts(difference, pair, truth):
    """Count 5σ matched-filter peaks of either sign over 3 px from any injection, 10 from saturation
    and 15 from the edge. σ is the Poisson noise of the inputs, scaled to the measured scatter, so
    it is independent of either program's noise image."""
    frames = [fits.getdata(pair / name, header=True) for name in ("new.fits", "ref.fits")]
    sigma = PAIRS[pair.name] / FWHM_PER_SIGMA
    variance = sum(pixels / np.float32(header["GAIN"]) for pixels, header in frames)
    score = cv2.GaussianBlur(difference, (0, 0), sigma)
    score /= np.sqrt(cv2.GaussianBlur(variance, (0, 0), sigma / np.sqrt(2)))
    saturated = (np.maximum(frames[0][0], frames[1][0]) >= UPPER_LIMIT).astype(np.uint8)
    is_searched = cv2.dilate(saturated, np.ones((21, 21), np.uint8)) == 0
    is_searched &= np.pad(np.ones(np.subtract(score.shape, 30), bool), 15)
    score /= compute_mad_sigma(score[is_searched][::7])
    y, x = np.nonzero(find_local_maxima(np.abs(score), 5, radius=3) & is_searched)
    offsets = np.hypot(x[:, None] + 1 - truth["x"], y[:, None] + 1 - truth["y"])
    return int(np.count_nonzero(offsets.min(axis=1) > 3))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, help="write HOTPANTS's metrics to this JSON file")
    output_path = parser.parse_args(arguments).write
    peer, data = shutil.which("hotpants"), os.environ.get("DIA_TEST_DATA")
    if not peer or not data:
        raise SystemExit("needs hotpants on PATH, and the test pairs under DIA_TEST_DATA")
    if b"dia-tools" in subprocess.run([peer, "--version"], capture_output=True).stdout:
        raise SystemExit(f"{peer} is dia-hotpants under another name")
    print("dia-hotpants / HOTPANTS - 1. pixels: 99th percentile of |noise ratio - 1|.")
    print(f"{'pair':15}{'flags':11}{'convolved':19}  KSUM00    flux   noise  pixels  artifacts")
    expected = {}
    for name in PAIRS:
        for mode in MODES:
            pair = Path(data, "pairs", name).resolve()
            actual, noise = measure_outputs(BIN / "dia-hotpants", pair, mode)
            reference, reference_noise = measure_outputs(peer, pair, mode)
            expected[f"{name} {mode}"] = reference
            is_valid = (noise > 0) & (reference_noise > 0)
            offsets = [
                f"{actual[key] / reference[key] - 1:+8.2%}" for key in ("ksum", "flux", "noise")
            ]
            noise_deviation = np.quantile(
                np.abs(noise[is_valid] / reference_noise[is_valid] - 1), 0.99
            )
            print(
                f"{name:15}{mode:11}{actual['convolved']:9}{reference['convolved']:10}{''.join(offsets)}"
                f"{noise_deviation:8.1%}  {actual['artifacts']} against {reference['artifacts']}",
                flush=True,
            )
    if output_path:
        lines = [f"{json.dumps(case)}: {json.dumps(row)}" for case, row in expected.items()]
        output_path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
