"""Run the commands on randomly corrupted copies of their own files: `make fuzz`.

A case passes if it ends within the limits of harness/forked.py, either with status 0 and FITS
output that fitsverify accepts, or with status 1, 2 or 3, one error line and no output.
"""

import argparse
import gzip
import io
import random
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

from astropy.io import fits

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import field  # noqa: E402
from harness.forked import Launcher  # noqa: E402

CARD_VALUES = (
    *(b"0", b"-1", b"1", b"3", b"99999999999", b"1E300", b"-1E30", b"1E-300", b"0.5", b"T"),
    *(b"''", b"'x'", b"'open", b"NaN", b"", b"(1,2)", b"'\xe9'", b"1.0e3", b"1,5"),
)
CELLS = (
    *(b"", b"nan", b"inf", b"-1", b"0", b"1e308", b"-1e308", b"1e-320", b"x", b'"', b"1,5"),
    *(b"9" * 30, b"\xff", b"=1+1", b"12:61:00", b"1e9", b"0.5", b"\n"),
)
ALGORITHMS = ("knn", "svm", "gbdt")  # a forest is stored as boosted trees are


def corrupt_bytes(data, rng):
    """Truncate `data`; overwrite, delete or repeat a run of bytes; or change random bytes."""
    offset, length = rng.randrange(len(data)), rng.choice((1, 4, 80, 2880))
    match rng.randrange(6):
        case 0:
            return data[:offset]
        case 1:
            return (
                data[:offset] + rng.choice((rng.randbytes, bytes))(length) + data[offset + length :]
            )
        case 2:
            return data[:offset] + data[offset + length :]
        case 3:
            return data[: offset + length] + data[offset:]
    corrupted = bytearray(data)
    for _ in range(rng.choice((1, 5, 50))):
        corrupted[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(corrupted)


def corrupt_cards(data, rng):
    cards = [
        offset
        for offset in range(0, len(data), 80)
        if re.match(rb"[-A-Z\d_ ]{8}= ", data[offset : offset + 10])
    ]
    corrupted = bytearray(data)
    for offset in rng.sample(cards, rng.choice((1, 1, 3))):
        match rng.randrange(5):
            case 0:
                corrupted[offset : offset + 80] = b" " * 80
            case 1:
                corrupted[offset + rng.randrange(32)] = rng.randrange(256)
            case _:
                corrupted[offset + 10 : offset + 80] = rng.choice(CARD_VALUES).rjust(20).ljust(70)
    return bytes(corrupted)


def corrupt_cells(data, rng):
    rows = [line.split(b",") for line in data.splitlines()]
    for _ in range(rng.choice((1, 3, 10))):
        column = rng.randrange(
            min(len(rows[0]), rng.choice((19, 999)))
        )  # favors the leading columns
        cell = rng.choice(CELLS)
        for row in rows[1:] if rng.random() < 0.2 else [rng.choice(rows)]:
            row[column] = cell
    return b"".join(b",".join(row) + b"\n" for row in rows)


def corrupt_archive_member(data, rng):
    """Corrupt one member of the zip archive `data`, keeping its checksum valid."""
    source, buffer = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
    target_name = rng.choice([*source.namelist(), *["description.json"] * 3])
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in source.namelist():
            content = source.read(name)
            if name == target_name and name.endswith(".json"):
                number = rng.choice(list(re.finditer(rb"-?\d[\d.]*", content))[:12])
                replacement = rng.choice((b"NaN", b"-1", b"1e999", b"null", b"[]", b'"x"', b"7"))
                content = content[: number.start()] + replacement + content[number.end() :]
            elif name == target_name:
                content = corrupt_bytes(content, rng)
            archive.writestr(name, content)
    return buffer.getvalue()


def build_corpus(launcher, directory):
    """Return (file name, bytes, mutators) tuples, each repeated by its sampling weight."""
    field.build_files(launcher, directory)
    corpus = []
    for name in field.READERS:
        if name.endswith(".fits"):
            corpus += [(name, (directory / name).read_bytes(), (corrupt_bytes, corrupt_cards))] * 4
        elif name.endswith(".csv"):
            mutators = corrupt_bytes, corrupt_cells, corrupt_cells
            is_slow = name in ("training.csv", "curve.csv")
            corpus += [(name, (directory / name).read_bytes(), mutators)] * (1 if is_slow else 3)
    pixels, header = fits.getdata(directory / "new.fits", header=True)
    for method in ("RICE_1", "GZIP_2", "HCOMPRESS_1"):
        fits.CompImageHDU(pixels, header, compression_type=method).writeto(buffer := io.BytesIO())
        corpus.append(("new.fits", buffer.getvalue(), (corrupt_bytes, corrupt_cards)))
    compressed = gzip.compress((directory / "new.fits").read_bytes(), mtime=0)
    corpus.append(("new.fits", compressed, (corrupt_bytes,)))
    for algorithm in ALGORITHMS:
        result = launcher.run(f"{field.TRAIN} {algorithm} training.csv", directory)
        assert result.status == 0, result.stderr
        corpus += [("model.npz", result.stdout, (corrupt_bytes, corrupt_archive_member))] * 3
    return corpus


def describe_failure(result, directory):
    output_files = [*directory.glob("out.*"), *directory.glob(".dia-*")]
    if result.status == 0:
        if (directory / "out.fits").exists():
            verification = subprocess.run(
                ["fitsverify", "out.fits"], cwd=directory, capture_output=True
            )
            if verification.returncode:
                return " ".join(re.findall(r"\*\*\* (?:Err|Warn).*", str(verification)))[:200]
        return None
    if (
        result.status not in (1, 2, 3)
        or result.stderr.count("\n") != 1
        or "memory" in result.stderr
    ):
        return f"status {result.status}: {result.stderr[-400:].strip()}"
    return "failed but wrote an output file" if output_files else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="each case is seeded by its number")
    parser.add_argument("--keep", type=Path, default=Path("build/fuzz"), help="failure directory")
    options = parser.parse_args()
    launcher = Launcher("matplotlib.figure", "sklearn.ensemble", "sklearn.svm", "astroalign")
    outcome_counts, max_cpu_seconds = Counter(), 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        corpus = build_corpus(launcher, directory)
        for number in range(options.first, options.first + options.count):
            rng = random.Random(number)
            name, data, mutators = rng.choice(corpus)
            corrupted_path = directory / f"{number}-{name}"
            corrupted_path.write_bytes(rng.choice(mutators)(data, rng))
            line = rng.choice(field.READERS[name]).format(corrupted_path.name)
            result = launcher.run(line, directory)
            if failure := describe_failure(result, directory):
                print(f"{line}\n    {failure}", flush=True)
                options.keep.mkdir(parents=True, exist_ok=True)
                shutil.copy(corrupted_path, options.keep)
            outcome = "FAILED" if failure else "rejected" if result.status else "read"
            outcome_counts[corrupted_path.suffix, outcome] += 1
            max_cpu_seconds = max(max_cpu_seconds, result.cpu_seconds)
            for path in (corrupted_path, *directory.glob("out.*"), *directory.glob(".dia-*")):
                path.unlink()
    launcher.close()
    for (suffix, outcome), count in sorted(outcome_counts.items()):
        print(f"{suffix:6}{outcome:9}{count:5}")
    print(f"slowest case: {max_cpu_seconds:.1f} CPU-seconds")
    return any(outcome == "FAILED" for _, outcome in outcome_counts)


if __name__ == "__main__":
    sys.exit(main())
