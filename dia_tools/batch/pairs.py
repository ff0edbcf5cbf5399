"""Enumeration of frame pairs from a manifest or a directory tree."""

import hashlib
import math
import os
import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.io.streams import get_file_stem
from dia_tools.io.tables import get_numbers, get_texts, read_table

_FILE_OPTIONS, _NUMERIC_OPTIONS = ("mask", "weight", "sigma", "var", "psf"), ("gain", "saturation")
_FILE_COLUMNS = [f"{role}_{name}" for role in ("ref", "new") for name in _FILE_OPTIONS]
_NUMERIC_COLUMNS = [f"{role}_{name}" for role in ("ref", "new") for name in _NUMERIC_OPTIONS]
_MANIFEST_COLUMNS = ("ref", "new", *_FILE_COLUMNS, *_NUMERIC_COLUMNS)


@dataclass(frozen=True)
class PairJob:
    """A pair of absolute frame paths, or an unpaired frame and the reason in `error`."""

    ref: str
    new: str
    options: tuple[str, ...] = ()  # dia-subtract options, formatted as --name=value
    error: str = ""

    @property
    def key(self) -> str:
        """Return an identifier that is safe in Make and the shell and depends only on the paths."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", get_file_stem(self.new)).strip("_")[:40] or "frame"
        paths = os.fsencode(self.ref + "\0" + self.new)
        return f"{stem}-{hashlib.sha256(paths).hexdigest()[:12]}"


def read_manifest(path: str) -> list[PairJob]:
    """Return a job per distinct row of the table at `path`, resolving paths from its directory."""
    table = read_table(path, expected=_MANIFEST_COLUMNS)
    is_regular_file = Path(path).is_file() and not path.startswith("/dev/")
    directory = (Path(path).parent if is_regular_file else Path()).absolute()
    columns = {}
    for name, header in _match_manifest_headers(table).items():
        if name in _NUMERIC_COLUMNS:
            numbers = get_numbers(table, header)
            columns[name] = ["" if math.isnan(number) else f"{number:.15g}" for number in numbers]
        else:
            texts = map(str.strip, get_texts(table, header))
            columns[name] = [text and str(directory / text) for text in texts]
    jobs: dict[str, PairJob] = {}
    for row in range(len(table)):
        cells = {name: values[row] for name, values in columns.items() if values[row]}
        ref, new = cells.pop("ref", ""), cells.pop("new", "")
        options = tuple(f"--{name.replace('_', '-')}={cell}" for name, cell in cells.items())
        error = (
            "" if ref and new else f"the manifest names no {'new frame' if ref else 'reference'}"
        )
        job = PairJob(ref, new, options, error)
        if jobs.setdefault(job.key, job) != job:
            raise InputError(f"{table.name}: row {row + 1} repeats a pair with different options")
    return list(jobs.values())


def _match_manifest_headers(table: Table) -> dict[str, str]:
    """Return the header of each manifest column, ignoring case, separators and bracketed units."""

    def normalize_header(header: str) -> str:
        return re.sub(r"[(\[].*|[\W_]", "", header.lower())

    headers = {}
    for name in _MANIFEST_COLUMNS:
        matches = [
            text for text in table.columns if normalize_header(text) == name.replace("_", "")
        ]
        if len(matches) > 1:
            raise InputError(f"{table.name}: columns {matches} all name {name}; keep one")
        if matches:
            headers[name] = matches[0]
    if not {"ref", "new"} <= headers.keys():
        raise InputError(f"{table.name}: needs a header row with the columns ref and new")
    return headers


def find_night_pairs(nights: str, references: str) -> list[PairJob]:
    """Return a job for each FITS file under the directory `nights`.

    If `references` is a directory, a frame's reference is the file whose stem is a prefix of the
    frame's name or of a parent directory's: m31.fits matches m31_0042.fits and m31/0042.fits.
    """
    root, reference_path = Path(nights).absolute(), Path(references).absolute()
    if not root.is_dir():
        raise InputError(f"{nights}: no such directory")
    if not reference_path.exists():
        raise InputError(f"{references}: no such file or directory")
    refs = list_fits_files(reference_path) if reference_path.is_dir() else [reference_path]
    refs_by_name: dict[str, list[Path]] = {}
    for ref in refs:
        refs_by_name.setdefault(get_file_stem(ref.name), []).append(ref)
    reference_files = {ref.resolve() for ref in refs}
    jobs = []
    for frame in list_fits_files(root):
        if frame.resolve() in reference_files:
            continue
        matches = refs
        if reference_path.is_dir():
            matches = _match_reference_names(frame.relative_to(root), refs_by_name)
        if len(matches) == 1:
            jobs.append(PairJob(str(matches[0]), str(frame)))
        else:
            cause = "multiple references match" if matches else "no reference matches"
            jobs.append(PairJob("", str(frame), error=f"{cause} the frame or directory name"))
    return jobs


def list_series_frames(manifest: str | None, nights: str, reference: str) -> tuple[str, list[str]]:
    """Return the reference and the frames of one series, from `manifest` or else `nights`."""
    if not manifest:
        if not Path(nights).is_dir():
            raise InputError(f"{nights}: no such directory")
        return reference, list(map(str, list_fits_files(Path(nights))))
    jobs = read_manifest(manifest)
    if len({job.ref for job in jobs}) != 1 or any(job.options or job.error for job in jobs):
        raise InputError(f"{manifest}: a series needs one ref, a new in each row, and no options")
    return jobs[0].ref, [job.new for job in jobs]


def _match_reference_names(frame: Path, refs_by_name: dict[str, list[Path]]) -> list[Path]:
    """Return the references whose name is the longest prefix that ends at a word boundary."""
    for name in (get_file_stem(frame.name), *reversed(frame.parent.parts)):
        for end in range(len(name), 0, -1):
            if name[:end] in refs_by_name and not name[end : end + 1].isalnum():
                return refs_by_name[name[:end]]
    return []


def list_fits_files(root: Path) -> list[Path]:
    """Return the sorted FITS files under `root`, excluding hidden entries and work directories.

    Hidden files may be incomplete transfers. Symbolic links to directories are visited last, so a
    link such as `latest` does not duplicate its target.
    """
    paths, visited, queue = [], set(), deque([root])
    while queue:
        directory = queue.popleft()
        if directory.resolve() in visited or (directory / "settings" / "folder.sh").exists():
            continue
        visited.add(directory.resolve())
        for entry in sorted(path for path in directory.iterdir() if not path.name.startswith(".")):
            if entry.is_dir():
                (queue.append if entry.is_symlink() else queue.appendleft)(entry)
            elif re.search(r"\.(fits?|fts)(\.gz|\.fz)?$", entry.name, re.IGNORECASE):
                paths.append(entry)
    return sorted(paths)
