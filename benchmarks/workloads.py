"""The inputs of `make bench`, cached on disk. Paths are relative to the benchmark directory."""

import numpy as np
from astropy.io import fits

from benchmarks.timing import time_command

_ALIGNED_OPTIONS = "--shift-x 0 --shift-y 0 --rotation 0"
_STARS_PER_MEGAPIXEL = {"sparse": 600, "crowded": 6000}


def _run_once(directory, name, line):
    if not (directory / f"{name}.done").exists():
        time_command(line, directory)
        (directory / f"{name}.done").touch()
    return name


def _simulate_once(directory, name, options):
    return _run_once(directory, name, f"dia-simulate -o {name} --seed 8 {options}")


def make_pair(directory, size, kind="sparse", aligned=True):
    megapixels = (size / 1024) ** 2
    options = f"--size {size} --stars {round(_STARS_PER_MEGAPIXEL[kind] * megapixels)}"
    options += f" --transients {round(20 * megapixels)} --cosmic-rays {round(10 * megapixels)}"
    name = f"{kind}-{size}" + "-unaligned" * (not aligned)
    _simulate_once(
        directory, name, f"{options} {_ALIGNED_OPTIONS * aligned} --write-stars {name}/stars.csv"
    )
    # SWarp takes its output grid from a header in a text file.
    header = fits.getheader(directory / name / "new.fits")
    keys = [key for key in header if key.startswith(("NAXIS", "CTYPE", "CRVAL", "CRPIX", "CD"))]
    text = "\n".join(header.cards[key].image for key in keys)
    (directory / name / "new.head").write_text(text + "\nEND     \n")
    return name


def make_atypical_pairs(directory):
    """Return {description: (reference path, new frame path)}."""
    kinds = {
        "6007 × 701": "--size 6007 --height 701",
        "2048², 8 px seeing": "--size 2048 --ref-seeing 4.2 --new-seeing 5.6",
        "2048², 100,000 stars": "--size 2048 --stars 100000 --brightest-star 12",
        "2048², spatially varying PSF": "--size 2048 --new-psf-variation 0.3",
    }
    pairs = {}
    for number, (kind, options) in enumerate(kinds.items()):
        name = _simulate_once(directory, f"atypical-{number}", f"{options} {_ALIGNED_OPTIONS}")
        pairs[kind] = f"{name}/ref.fits", f"{name}/new.fits"
    baseline = make_pair(directory, 2048)
    for role in ("ref", "new"):
        with fits.open(directory / baseline / f"{role}.fits") as hdus:
            pixels, header = hdus[0].data, hdus[0].header
            fits.CompImageHDU(pixels, header).writeto(
                directory / baseline / f"{role}.fz", overwrite=True
            )
            half_masked = np.where(np.arange(pixels.shape[1]) < pixels.shape[1] / 2, np.nan, pixels)
            fits.writeto(
                directory / baseline / f"{role}-half.fits",
                half_masked.astype("f4"),
                header,
                overwrite=True,
            )
    pairs["2048², Rice-compressed"] = f"{baseline}/ref.fz[1]", f"{baseline}/new.fz[1]"
    pairs["2048², float, half masked"] = f"{baseline}/ref-half.fits", f"{baseline}/new-half.fits"
    return pairs


def make_references(directory):
    return _simulate_once(
        directory, "nights", "--size 2048 --references 10 --cosmic-rays 200 --satellites 1"
    )


def make_products(directory, size):
    """Return the directory of a field, after writing the output of every pipeline stage to it."""
    field = make_pair(directory, size, aligned=False)
    steps = (
        "dia-align ref.fits new.fits -o pair.fits",
        "dia-subtract pair.fits -o diff.fits",
        "dia-detect diff.fits --threshold 4 -o detected.csv",
        "dia-features detected.csv -o featured.csv",
        "dia-classify featured.csv -o classified.csv",
        "dia-score classified.csv --truth truth.csv --list -o listed.csv",
    )
    time_command(" && ".join([f"cd {field}", *steps]), directory)
    return field


def format_commands(field):
    lines = {
        "dia-simulate": "--size 4096 -o out-field && rm -r out-field",
        "dia-inject": "{0}/new.fits --write-truth out.csv -o out.fits",
        "dia-calibrate": "{0}/new.fits --catalog {0}/stars.csv -o out.fits",
        "dia-align": "{0}/ref.fits {0}/new.fits -o out.fits",
        "dia-subtract": "{0}/pair.fits -o out.fits",
        "dia-detect": "{0}/diff.fits -o out.csv",
        "dia-features": "{0}/detected.csv -o out.csv",
        "dia-train": "{0}/featured.csv --truth {0}/truth.csv -o out.npz",
        "dia-classify": "{0}/featured.csv -o out.csv",
        "dia-score": "{0}/classified.csv --truth {0}/truth.csv -o out.csv",
        "dia-phot": "{0}/diff.fits --catalog {0}/truth.csv -o out.csv",
        "dia-group": "{0}/classified.csv -o out.csv",
        "dia-report": "{0}/classified.csv --image {0}/diff.fits -o out.html",
        "dia-plot": "significance {0}/listed.csv -o out.png",
    }
    return {name: f"{name} {arguments.format(field)}" for name, arguments in lines.items()}


def make_long_tables(directory, field, count):
    """Return the names of the candidate tables of `field`, replicated to `count` rows each."""
    names = []
    for stage in ("detected", "featured", "classified"):
        header, *rows = (directory / field / f"{stage}.csv").read_text().splitlines(keepends=True)
        ref_id = rows[0].split(",")[header.split(",").index("ref_id")]
        names.append(f"{stage}-{count}.csv")
        with (directory / names[-1]).open("w") as output_stream:
            output_stream.write(header)
            for start in range(0, count, len(rows)):
                output_stream.write(
                    "".join(rows[: count - start]).replace(ref_id, f"{ref_id}-{start}")
                )
    return names
