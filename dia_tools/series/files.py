"""The output directory of a series, and the record that it keeps of each epoch.

A record is `epochs/SETTINGS/FRAME.npz`. Both names are digests of file contents and options, so a
record is found if and only if everything that it depends on is unchanged.
"""

import fcntl
import hashlib
import io
import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError, UsageError
from dia_tools.core.table import Table
from dia_tools.core.transform import Transform
from dia_tools.io.streams import open_output
from dia_tools.series.epoch import Epoch, Measurements
from dia_tools.series.flux_maps import FluxMaps

RECORD_VERSION = 2
TABLES = ("candidates.csv", "objects.csv", "lightcurves.csv", "epochs.csv")
REPORT, REFERENCE = "report.html", "reference.fits"
_BYTE_OFFSET = 128  # makes the high bytes of a small difference zero for either sign


def compute_digest(*values: object) -> str:
    """Return 20 hex digits that identify the `repr` of `values`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:20]


def identify_file(path: str) -> str:
    """Return a digest of the name and content of `path`, which may be FILE[EXT]."""
    file = Path(path if Path(path).exists() else path.rpartition("[")[0] or path)
    if file.exists() and not file.is_file() or path == "-":
        raise InputError(f"{path}: not a regular file; a series reads its inputs more than once")
    try:
        with file.open("rb") as stream:
            return compute_digest(Path(path).name, hashlib.file_digest(stream, "sha256").digest())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def claim_directory(directory: Path, inputs: list[str]) -> None:
    """Create the output `directory`. Raises UsageError if a run would replace other files."""
    is_series = (directory / "epochs" / ".lock").exists()
    outputs = {(directory / name).resolve() for name in (*TABLES, REPORT)}
    for path in inputs:
        if Path(path).resolve() in outputs:
            raise UsageError(f"{path}: is an input and would be replaced; copy it elsewhere")
    for name in () if is_series else (*TABLES, REPORT, "differences"):
        if (directory / name).exists():
            raise UsageError(f"{directory / name}: would be replaced; use another directory")
    (directory / "epochs").mkdir(parents=True, exist_ok=True)


@contextmanager
def hold_lock(path: Path, is_shared: bool = False) -> Iterator[None]:
    """Wait for the lock file `path` and hold it. The kernel releases it if the run is killed."""
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX)
        yield


def get_difference_path(directory: Path, image_id: str) -> Path:
    """Return the path of the difference of `image_id`, which is kept only on request."""
    return directory / "differences" / (re.sub(r"[^\w.+-]", "_", image_id) + ".fits")


def remove_other_records(records: Path) -> None:
    """Delete the records that were made with other settings than those in `records`."""
    for path in records.parent.iterdir():
        if path != records and re.fullmatch("[0-9a-f]{20}", path.name):
            shutil.rmtree(path)


@dataclass(frozen=True)
class Record:
    """The stored results of one frame: a zip archive of JSON documents and NumPy arrays."""

    path: Path

    def write_results(self, epoch: Epoch, results: Measurements | None = None) -> None:
        """Write the record atomically. A frame that failed has no `results`."""
        members: dict[str, Any] = {"epoch": vars(epoch)}
        if results is not None:
            columns, maps = results.candidates.columns, results.maps
            texts = {n: v.tolist() if v.dtype == object else None for n, v in columns.items()}
            members |= {
                "columns": texts,
                "numbers": np.array([columns[n] for n in texts if texts[n] is None], float),
                "stamps": results.stamps,
                "controls": results.controls.astype(float),
                "star_ratios": results.star_ratios,
                "transform": maps.transform.coefficients,
                "fwhm": maps.fwhm,
                "ratios": maps.ratios,
                "score": _encode_plane(maps.score),
                "log_error": _encode_plane(maps.log_error),
                "mask": maps.mask,
            }
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_ZSTANDARD, compresslevel=1) as archive:
            for name, value in members.items():
                is_array = isinstance(value, np.ndarray)
                with archive.open(name + (".npy" if is_array else ".json"), "w") as member:
                    if is_array:
                        np.save(member, value)
                    else:
                        member.write(json.dumps(value).encode())
        self.path.parent.mkdir(exist_ok=True)
        with open_output(str(self.path)) as stream:
            stream.write(content.getbuffer())

    def read_epoch(self) -> Epoch | None:
        """Return the scalars, or None if the record is missing or truncated."""
        return Epoch(**self.read_members("epoch")[0]) if zipfile.is_zipfile(self.path) else None

    def read_candidates(self) -> Table:
        """Return `Measurements.candidates`."""
        texts, numbers = self.read_members("columns", "numbers")
        rows = iter(numbers)
        return Table(
            {n: next(rows) if v is None else np.array(v, object) for n, v in texts.items()}
        )

    def read_maps(self) -> FluxMaps:
        """Return `Measurements.maps`."""
        names = "score", "log_error", "mask", "transform", "fwhm", "ratios"
        score, log_error, mask, coefficients, *others = self.read_members(*names)
        transform = Transform(coefficients, mask.shape)
        return FluxMaps(_decode_plane(score), _decode_plane(log_error), mask, transform, *others)

    def read_members(self, *names: str) -> list[Any]:
        """Return the arrays or JSON values `names`."""
        try:
            with np.load(self.path) as archive:
                return [
                    archive[name] if name in archive else json.loads(archive[f"{name}.json"])
                    for name in names
                ]
        except Exception as error:  # zipfile, zstd, json and numpy raise different types
            raise InputError(f"{self.path}: damaged; delete it and run again") from error


def _encode_plane(plane: Array) -> Array:
    """Return the byte planes of the differences between neighbors, which compress far better."""
    steps = np.diff(plane, prepend=plane.dtype.type(0)) + plane.dtype.type(_BYTE_OFFSET)
    steps = steps.astype(plane.dtype.newbyteorder("<"), copy=False)
    return np.ascontiguousarray(np.moveaxis(steps[..., None].view(np.uint8), -1, 0))


def _decode_plane(byte_planes: Array) -> Array:
    steps = np.stack(tuple(byte_planes), axis=-1).view(f"<i{len(byte_planes)}")[..., 0]
    return np.cumsum(steps - steps.dtype.type(_BYTE_OFFSET), axis=1, dtype=steps.dtype)
