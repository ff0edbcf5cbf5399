"""Accuracy of stacking, calibration and photometry: `python -m benchmarks.lightcurves [PART...]`.

The commands run with default options. Real frames are read from DIA_TEST_DATA.
"""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.stats import norm

from benchmarks.pipe import read_pipe_table, run_pipe
from dia_tools.core.frame import Frame
from dia_tools.core.table import Table
from dia_tools.core.threads import parallel_map
from dia_tools.io.bundles import read_difference
from dia_tools.io.frames import read_frame
from dia_tools.io.simulations import save_frame, save_table
from dia_tools.io.tables import read_table
from dia_tools.prepare.frame import prepare
from dia_tools.score.matching import match_truth
from dia_tools.simulate import Config
from dia_tools.simulate.camera import expose_field
from dia_tools.simulate.exposure import plan_exposure
from dia_tools.simulate.field import draw_field

DECAM_SOURCE = 129.7, 128.6  # 1-based, as are all positions given to the commands
EVENT_FRAME, EVENT = 96, (279.8, 223.9)
MICROLENS_REFERENCE = 173
FIELDS = (
    "",
    "--ref-seeing 2.6 --new-seeing 1.7 --rotation 25",
    "--new-seeing 4 --moffat-beta 3 --new-ellipticity 0.2",
    "--star-density 120000 --new-psf-variation 0.2",
)


def format_position(position):
    return "--at", "{},{}".format(*position)


def measure_decam_curve(data, directory):
    """Return the five forced fluxes, and the rows of dia-group at the source."""
    frames = data / "decam_transient"
    run_pipe(directory, ["stack", *sorted(frames.glob("*OBS18*")), "-o", "ref.fits"])
    differences, tables = [], []
    for n, new in enumerate(sorted(frames.glob("*OBS04*"))):
        differences.append(f"{n}.fits")
        tables.append(f"{n}.csv")
        run_pipe(directory, ["subtract", "ref.fits", new, "-o", differences[-1]])
        run_pipe(directory, ["detect", differences[-1], "-o", tables[-1]])
    curve = read_pipe_table(directory, ["phot", *differences, *format_position(DECAM_SOURCE)])
    rows = read_pipe_table(directory, ["group", *tables])
    distances = np.hypot(rows["x"] + 1 - DECAM_SOURCE[0], rows["y"] + 1 - DECAM_SOURCE[1])
    return curve["flux"], rows.take(distances < 2)


def measure_microlens_curves(data, directory, numbers=None):
    """Return frame numbers, the event's curve, and scatter / error per star, brightest first."""
    frames = {int(path.stem[-4:]): path for path in sorted((data / "microlens").glob("*.fits"))}
    reference = frames.pop(MICROLENS_REFERENCE)
    numbers = sorted(numbers or frames, key=lambda number: number != EVENT_FRAME)
    differences = [f"{number}.fits" for number in numbers]
    parallel_map(
        lambda n: run_pipe(directory, ["subtract", reference, frames[n], "-o", f"{n}.fits"]),
        numbers,
    )
    first = read_difference(str(directory / differences[0]))
    sources = prepare(Frame(first.reference, mask=first.mask & 1)).sources
    sources = sources[(sources.snr > 10) & (np.hypot(*(sources.points + 1 - EVENT).T) > 15)]
    x, y = np.vstack([np.subtract(EVENT, 1), sources.points]).T
    save_table(directory / "stars.csv", Table({"x": x, "y": y}))
    curves = read_pipe_table(directory, ["phot", *differences, "--catalog", "stars.csv"])
    flux, error, flags = (curves[c].reshape(len(x), -1)[1:] for c in ("flux", "flux_err", "flags"))
    # Stars are not selected by scatter; the median is robust to the few variables.
    weight = np.where(flags == 0, error**-2, 0)
    is_unflagged = (flags == 0).mean(axis=1) > 0.7
    flux, weight = np.nan_to_num(flux[is_unflagged]), weight[is_unflagged]
    mean = np.average(flux, axis=1, weights=weight, keepdims=True)
    chi2 = np.sum((flux - mean) ** 2 * weight, axis=1) / (np.count_nonzero(weight, axis=1) - 1)
    order = np.argsort(numbers)
    return np.array(numbers)[order], curves.take(order), np.sqrt(chi2)


def simulate_exposures(configs):
    """Yield the field of `configs[0]` in the conditions of each config, randomly dithered."""
    field, rng = draw_field(configs[0]), np.random.default_rng(configs[0].seed)
    for epoch, config in enumerate(configs):
        plan = plan_exposure(config, False)
        pointing = plan.pointing.translate(*rng.uniform(-5, 5, 2))
        yield Frame(expose_field(field, replace(plan, epoch=epoch, pointing=pointing))[0])


def measure_depth_gain(directory, count, size=1024):
    """Return the flux scatter of a single-frame difference divided by that of two stacks of `count`
    frames, and the latter scatter divided by the reported error."""
    config = Config(seed=7200 + count, size=size, star_density=8000, cosmic_rays=size // 30)
    names = [f"{n}.fits" for n in range(2 * count)]
    for name, frame in zip(names, simulate_exposures([config] * 2 * count), strict=True):
        save_frame(directory / name, frame)
    run_pipe(directory, ["stack", *names[:count], "-o", "a.fits"])
    run_pipe(directory, ["stack", *names[count:], "-o", "b.fits"])
    x, y = np.mgrid[25 : size - 25 : 7, 25 : size - 25 : 7].reshape(2, -1).astype(float)
    save_table(directory / "positions.csv", Table({"x": x, "y": y}))
    single, stacked = (
        read_pipe_table(directory, ["subtract", *pair], ["phot", "--catalog", "positions.csv"])
        for pair in ((names[0], names[count]), ("a.fits", "b.fits"))
    )

    def measure_scatter(values):
        return np.nanpercentile(np.abs(values), 90) / norm.ppf(0.95)

    return measure_scatter(single["flux"]) / measure_scatter(stacked["flux"]), measure_scatter(
        stacked["snr"]
    )


def simulate_field(directory, seed, options):
    run_pipe(
        directory,
        ["simulate", "-o", ".", "--seed", seed, "--write-stars", "stars.csv", *options.split()],
    )


def measure_zero_point_error(directory):
    """Return fitted - true zero point, with 30% of the catalog magnitudes biased faint."""
    stars = read_table(directory / "stars.csv").select(["ra", "dec", "mag"])
    rng = np.random.default_rng(1)
    offsets = (rng.permutation(len(stars)) < 0.3 * len(stars)) * rng.uniform(0.1, 2, len(stars))
    save_table(directory / "catalog.csv", stars.with_columns({"mag": stars["mag"] + offsets}))
    run_pipe(
        directory, ["calibrate", "new.fits", "--catalog", "catalog.csv", "-o", "calibrated.fits"]
    )
    fitted, true = (read_frame(str(directory / f"{n}.fits")).meta for n in ("calibrated", "new"))
    return fitted.zero_point - true.zero_point


FAINT_OPTIONS = "--transients 40 --faintest-host 18 --hostless 400 --min-snr 3 --max-snr 8"


def measure_magnitude_errors(directory):
    """Return the magnitude of 50% recall minus mag_limit, and the median magnitude error of bright
    sources. Requires the output of `measure_zero_point_error`."""
    run_pipe(directory, ["subtract", "ref.fits", "calibrated.fits", "-o", "diff.fits"])
    truth = read_table(directory / "truth.csv")
    forced = read_pipe_table(directory, ["phot", "diff.fits", "--catalog", "truth.csv"])
    limits, bright = forced["mag_limit"], (forced["snr"] > 50) & (forced["flags"] == 0)
    is_detected = np.isin(
        np.arange(len(truth)),
        match_truth(read_pipe_table(directory, ["detect", "diff.fits"]), truth),
    )
    relative_mag = (truth["mag"] - limits)[np.isfinite(limits)]
    sign = np.where(is_detected[np.isfinite(limits)], 1, -1)

    def compute_loss(offset):  # the measured S/N is normal with unit variance
        return -norm.logcdf(sign * 5 * (10 ** (0.4 * (offset - relative_mag)) - 1)).clip(-5).sum()

    offset = minimize(compute_loss, 0.0, method="Nelder-Mead", options={"xatol": 1e-3}).x[0]
    return offset, np.median((forced["mag"] - truth["mag"])[bright])


# Each part yields rows of (label, value, minimum, maximum).
def evaluate_decam(data, directory):
    flux, rows = measure_decam_curve(data, directory)
    yield "maximum flux deviation from the mean", np.abs(flux / flux.mean() - 1).max(), 0, 0.2
    yield "objects at the source", len(set(rows["object_id"])), 1, 1
    yield "epochs at the source", rows["n_epochs"].max(initial=0), 5, 5


def evaluate_microlens(data, directory):
    numbers, curve, ratios = measure_microlens_curves(data, directory)
    flux = curve["flux"]
    yield "frame of the first peak", numbers[flux[numbers <= 50].argmax()], 10, 30
    yield "frame of the main peak", numbers[flux.argmax()], 94, 98
    yield (
        "maximum flux from frame 160 / peak",
        abs(flux[numbers >= 160]).max() / flux.max(),
        0,
        0.05,
    )
    for count in (len(ratios), len(ratios) // 4):
        yield f"scatter / error of the {count} brightest stars", np.median(ratios[:count]), 0, 1.5


def evaluate_depth(_, directory):
    for count in (4, 9):
        gain, pull = measure_depth_gain(directory, count)
        yield f"{count} frames: depth gain / √N", gain / count**0.5, 0.9, np.inf
        yield f"{count} frames: scatter / error", pull, 0.9, 1.1


def evaluate_calibration(_, directory):
    for index, options in enumerate(FIELDS):
        simulate_field(directory, 7300 + index, f"{FAINT_OPTIONS} {options}")
        yield (
            f"field {index + 1}: zero point error",
            measure_zero_point_error(directory),
            -0.01,
            0.01,
        )
        offset, bias = measure_magnitude_errors(directory)
        yield f"field {index + 1}: magnitude of 50% recall - limit", offset, -0.15, 0.15
        yield f"field {index + 1}: magnitude error of bright transients", bias, -0.01, 0.01


PARTS = {
    "decam": evaluate_decam,
    "microlens": evaluate_microlens,
    "depth": evaluate_depth,
    "calibration": evaluate_calibration,
}


def main(names=()):
    """Print the metrics of the parts `names`; return whether all are within their ranges."""
    data = Path(os.environ["DIA_TEST_DATA"]).resolve() if os.environ.get("DIA_TEST_DATA") else None
    results = []
    for name in names or PARTS:
        if data is None and name in ("decam", "microlens"):
            print(f"{name}: not measured; set DIA_TEST_DATA")
            continue
        with tempfile.TemporaryDirectory() as directory:
            for label, value, minimum, maximum in PARTS[name](data, Path(directory)):
                results.append(minimum <= value <= maximum)
                status = f"[{minimum}, {maximum}] {'ok' if results[-1] else 'MISSED'}"
                print(f"{name + ': ' + label:<64}{value:10.4g}  {status}", flush=True)
    return all(results)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
