"""Accuracy, speed and memory of dia-series: `python -m benchmarks.series [PART...]`.

`speed` needs HOTPANTS on PATH, and `microlens` the real frames in DIA_TEST_DATA.
"""

import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from astropy.io import fits

from benchmarks.timing import time_command
from dia_tools.align import align
from dia_tools.core.frame import Frame, Metadata
from dia_tools.core.table import Table
from dia_tools.io.frames import read_frame
from dia_tools.io.simulations import save_frame, save_table
from dia_tools.io.tables import read_table
from dia_tools.series.files import identify_file
from dia_tools.simulate import Config
from dia_tools.simulate.camera import expose_field
from dia_tools.simulate.exposure import plan_exposure
from dia_tools.simulate.field import draw_field

CONFIG = Config(seed=1700, size=512, transients=0, ref_exposure=600, saturation=3e5, cosmic_rays=8)
FRAMES_PER_NIGHT = 4
PERIOD = 5.366  # days, of the variable stars
MICROLENS_EVENT = 264.5, 228.5  # 1-based, in frame 0173
_CONSTANT_COUNT, _SUPERNOVA_COUNT, _VARIABLE_COUNT, _BLANK_COUNT = 12, 8, 4, 100


@dataclass(frozen=True)
class Season:
    """The truth of a simulated season, on the reference's grid and in its units."""

    positions: Table  # x, y and kind: constant, supernova, variable, faint or blank
    mjd: np.ndarray
    flux: np.ndarray  # (positions, frames), new minus reference
    is_unusable: np.ndarray


def simulate_season(directory, frame_count, config=CONFIG):
    """Write ref.fits, positions.csv and frames/*.fits to `directory`, and return their `Season`.

    The frames have no WCS or zero point. They vary in seeing by a factor of 2.3, half of them are
    turned by a meridian flip, a third have cloud, and every 40th is unusable.
    """
    field, rng = draw_field(config), np.random.default_rng(config.seed)
    nights, slots = np.divmod(np.arange(frame_count), FRAMES_PER_NIGHT)
    mjd = 60000.1 + nights + 0.05 * slots + rng.uniform(0, 0.04, frame_count)
    kinds, x, y = _choose_positions(field, rng)
    flux, ref_flux = _draw_curves(rng, kinds, mjd)
    zero_point = field.ref.zero_point

    def expose_sources(exposure, source_flux, exposure_config):
        has_flux = source_flux > 0
        added = {
            "x": x[has_flux],
            "y": y[has_flux],
            "mag": 20 - 2.5 * np.log10(source_flux[has_flux]),
        }
        stars = Table.concatenate([field.stars, Table(added)])
        return expose_field(replace(field, stars=stars, config=exposure_config), exposure)[0]

    meta = Metadata(filter="r", gain=config.gain, saturation=config.saturation)
    save_frame(directory / "ref.fits", Frame(expose_sources(field.ref, ref_flux, config), meta))
    (directory / "frames").mkdir()
    is_unusable = np.arange(frame_count) % 40 == 17
    for index in range(frame_count):
        conditions = replace(
            config,
            new_seeing=rng.uniform(1.9, 3.0),
            new_ellipticity=rng.uniform(0, 0.15),
            cloud=0.3 * (index % 3 == 2),
            transparency=rng.uniform(0.4, 1) if index % 3 == 2 else 1,
        )
        pixels = expose_sources(
            plan_exposure(conditions, True, index + 1), flux[:, index], conditions
        )
        if is_unusable[index]:  # overcast, or a read-out failure
            noise = rng.normal(np.median(pixels), np.median(pixels) ** 0.5, pixels.shape)
            pixels = noise if index % 80 == 17 else np.zeros_like(pixels)
        pixels = np.rot90(pixels, 2 * (slots[index] >= FRAMES_PER_NIGHT // 2))
        frame = Frame(pixels, replace(meta, mjd=mjd[index]))
        save_frame(directory / "frames" / f"{index:04}.fits", frame)
    x, y = field.new.pointing.to_frame(field.ref.pointing, x, y)
    positions = Table({"x": x, "y": y, "kind": kinds})
    save_table(directory / "positions.csv", positions.take(kinds != "faint").select(["x", "y"]))
    unit = 10 ** (0.4 * (zero_point - 20)) / config.gain
    return Season(positions, mjd, (flux - ref_flux[:, None]) * unit, is_unusable)


def _choose_positions(field, rng):
    """Return the kind, x and y of the added sources and blank positions, on a jittered grid."""
    counts = _CONSTANT_COUNT, _SUPERNOVA_COUNT, _VARIABLE_COUNT, _BLANK_COUNT, 2
    kinds = np.repeat(["constant", "supernova", "variable", "blank", "faint"], counts)
    steps = np.linspace(30, field.config.size - 30, 12)
    points = rng.permutation(np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2))[: len(kinds)]
    return kinds.astype(object), *(points + rng.uniform(-4, 4, points.shape)).T


def _draw_curves(rng, kinds, mjd):
    """Return the flux of each source in the frames and in the reference; 1 is magnitude 20."""
    scale = np.exp(rng.uniform(np.log(3), np.log(100), (len(kinds), 1)))
    age = (mjd - rng.uniform(mjd[0], mjd[-1], (len(kinds), 1)) + 0.2 * np.ptp(mjd)) / np.ptp(mjd)
    phase = 2 * np.pi * mjd / PERIOD
    curves = {
        "constant": scale + 0 * mjd,
        "supernova": scale * (10 * age.clip(0)) ** 2 * np.exp(-10 * age.clip(0)) / 0.54,
        "variable": (20 + scale) * (1 + 0.5 * np.sin(phase) + 0.15 * np.sin(2 * phase)),
        "faint": 0.5 * (np.abs(mjd - np.median(mjd)) < 0.2 * np.ptp(mjd)),
    }
    flux = np.select([kinds[:, None] == kind for kind in curves], list(curves.values()))
    return flux, np.where(kinds == "variable", 1.3 * (20 + scale[:, 0]), 0)


def read_curves(directory, season):
    """Return the light-curve rows of the given positions, with their truth and kind."""
    curves = read_table(directory / "lightcurves.csv")
    curves = curves.take(curves["id"] <= np.sum(season.positions["kind"] != "faint"))
    rows, frames = (
        curves["id"].astype(int) - 1,
        np.abs(curves["mjd"][:, None] - season.mjd).argmin(1),
    )
    return curves.with_columns(
        {"true_flux": season.flux[rows, frames], "kind": season.positions["kind"][rows]}
    )


def measure_seeing_trend(curves, epochs):
    """Return the change of flux / truth of bright sources over the range of seeing."""
    bright = curves.take((curves["true_flux"] > 20 * curves["flux_err"]) & (curves["flags"] == 0))
    seeing_by_id = dict(zip(epochs["image_id"], epochs["seeing_fwhm"], strict=True))
    seeing = np.array([seeing_by_id[name] for name in bright["image_id"]])
    weights = bright["true_flux"] / bright["flux_err"]
    return np.polyfit(seeing, bright["flux"] / bright["true_flux"], 1, w=weights)[0] * np.ptp(
        seeing
    )


def evaluate_season(directory, season):
    """Yield the accuracy of dia-series on a `season` in `directory`."""
    command = "dia-series ref.fits frames/*.fits --catalog positions.csv -o series"
    time_command(command, directory)
    curves, epochs = (
        read_curves(directory / "series", season),
        read_table(directory / "series/epochs.csv"),
    )
    objects = read_table(directory / "series/objects.csv")
    expected_count = len(set(curves["id"])) * np.sum(~season.is_unusable)
    yield (
        "fraction of usable epochs with a flux",
        np.isfinite(curves["flux"]).sum() / expected_count,
    )
    yield (
        "unusable frames that were measured",
        np.sum(season.is_unusable & (epochs["failure_cause"] == "")),
    )
    pulls = (curves["flux"] - curves["true_flux"]) / curves["flux_err"]
    for kind in ("constant", "supernova", "variable", "blank"):
        yield (
            f"rms of (flux - truth) / error, {kind}",
            np.nanmean(pulls[curves["kind"] == kind] ** 2) ** 0.5,
        )
    yield "change of flux / truth over the range of seeing", measure_seeing_trend(curves, epochs)
    is_bright = curves["true_flux"] > 20 * curves["flux_err"]
    yield (
        "median of flux / truth",
        np.median(curves["flux"][is_bright] / curves["true_flux"][is_bright]),
    )
    periods = objects["best_period"][np.flatnonzero(season.positions["kind"] == "variable")]
    yield "largest relative error of a period", np.abs(periods / PERIOD - 1).max()
    faint = season.positions.take(season.positions["kind"] == "faint")
    distances = np.hypot(objects["x"][:, None] - faint["x"], objects["y"][:, None] - faint["y"])
    yield (
        f"sources of {len(faint)} found below the limit of one epoch",
        np.sum(distances.min(0) < 2),
    )
    is_false = (
        (objects["object_origin"] != "target") & (distances.min(1) >= 2) & (objects["is_real"] != 0)
    )
    for origin in ("detection", "coadd"):
        yield (
            f"false objects of origin {origin}",
            np.sum(is_false & (objects["object_origin"] == origin)),
        )
    records = list(directory.glob("series/epochs/*/*.npz"))
    yield (
        "kB per epoch in the directory",
        sum(p.stat().st_size for p in records) / len(records) / 1e3,
    )
    time_command(f"{command} --bin", directory)
    nightly = read_curves(directory / "series", season)
    yield (
        "rms of flux / error, blank, binned",
        np.nanmean(nightly["snr"][nightly["kind"] == "blank"] ** 2) ** 0.5,
    )


def evaluate_accuracy(directory):
    yield from evaluate_season(directory, simulate_season(directory, 200))


def evaluate_microlens(directory):
    if not os.environ.get("DIA_TEST_DATA"):
        return
    frames = Path(os.environ["DIA_TEST_DATA"]).resolve() / "microlens"
    time_command(f"dia-series '{frames}'/*0173.fits '{frames}'/*.fits -o series", directory)
    objects, curves = (
        read_table(directory / f"series/{n}.csv") for n in ("objects", "lightcurves")
    )
    distances = np.hypot(
        objects["x"] + 1 - MICROLENS_EVENT[0], objects["y"] + 1 - MICROLENS_EVENT[1]
    )
    event = distances.argmin()
    yield "objects within 8 px of the event", np.sum(distances < 8)
    yield "its rank by chi2", np.sum(objects["chi2"] >= objects["chi2"][event])
    curve = curves.take(curves["id"] == objects["object_id"][event])
    for number in ("0020", "0050", "0096", "0170"):
        (row,) = [row for row, name in enumerate(curve["image_id"]) if f"{number}-" in name]
        yield f"its flux in frame {number}", curve["flux"][row]


def evaluate_speed(directory, frame_count=100, aligned_count=12):
    """Yield the seconds per epoch of a whole run and of HOTPANTS, each on two cores."""
    if not shutil.which("hotpants"):
        return
    simulate_season(directory, frame_count, replace(CONFIG, saturation=6e4, ref_exposure=120))
    reference = read_frame(str(directory / "ref.fits"))
    for index in range(aligned_count):
        pair = align(reference, read_frame(str(directory / f"frames/{index:04}.fits")))
        for name, image in (("new", pair.new), ("ref", pair.ref)):
            fits.writeto(directory / f"{name}-{index}.fits", image.pixels)
    hotpants = (
        f"seq 0 {aligned_count - 1} | xargs -P 2 -I @ hotpants -inim new-@.fits -tmplim ref-@.fits "
        "-outim out-@.fits -tu 55000 -iu 55000 -v 0"
    )
    peer = time_command(hotpants, directory).seconds / aligned_count
    seconds = time_command(
        "dia-series ref.fits frames/*.fits -o series --threads 2", directory
    ).seconds
    yield "seconds per epoch, dia-series", seconds / frame_count
    yield "seconds per epoch, HOTPANTS on aligned frames", peer
    yield "ratio", seconds / frame_count / peer


def evaluate_memory(directory, frame_counts=(200, 2000), subtracted_count=16):
    """Yield the peak memory of a run in one process, on small frames so that epochs dominate it.

    Each run subtracts `subtracted_count` frames. The other epochs are copies of their records, as
    in a resumed run; subtracting them all would take over ten minutes.
    """
    simulate_season(directory, subtracted_count, replace(CONFIG, size=200, star_density=60000))
    originals = sorted(directory.glob("frames/*.fits"))
    command = "dia-series ref.fits frames/*.fits -o series --threads 1"
    time_command(f"{command} --shard 1/1", directory)
    (records,) = directory.glob("series/epochs/*/")
    for start, stop in pairwise((subtracted_count, *frame_counts)):
        for index in range(start, stop):
            _copy_epoch(originals[index % subtracted_count], index, records)
        for frame in originals:
            _get_record_path(records, frame).unlink()
        megabytes = time_command(command, directory).megabytes
        causes = read_table(directory / "series/epochs.csv")["failure_cause"]
        yield f"MB for {np.sum(causes == '')} epochs", megabytes


def _get_record_path(records, frame):
    return records / f"{identify_file(str(frame))}.npz"


def _copy_epoch(frame, index, records):
    """Link `frame` as the frame `index`, and copy its record with a new image_id and time."""
    link = frame.with_stem(f"{index:04}")
    link.symlink_to(frame)
    with (
        ZipFile(_get_record_path(records, frame)) as source,
        ZipFile(_get_record_path(records, link), "w") as target,
    ):
        epoch = json.loads(source.read("epoch.json"))
        epoch["image_id"] = f"copy-{index:08}"
        epoch["mjd"] += (index - int(frame.stem)) / FRAMES_PER_NIGHT
        for name in source.namelist():
            target.writestr(name, json.dumps(epoch) if name == "epoch.json" else source.read(name))


PARTS = {
    "accuracy": evaluate_accuracy,
    "microlens": evaluate_microlens,
    "speed": evaluate_speed,
    "memory": evaluate_memory,
}


def main(names=()):
    """Print the measurements of the parts `names`, by default all."""
    for name in names or PARTS:
        with tempfile.TemporaryDirectory() as directory:
            for label, value in PARTS[name](Path(directory)):
                print(f"{name + ': ' + label:<64}{value:10.4g}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
