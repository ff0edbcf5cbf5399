"""Byte streams for files and pipes: input, temporary files and atomic output."""

import errno
import fcntl
import io
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from dia_tools.core.errors import InputError, UsageError
from dia_tools.core.threads import THREADS

STANDARD_STREAM = "-"
PARTIAL_FILES: set[Path] = set()  # incomplete outputs, which the signal handler removes
_BUFFER_SIZE = 1 << 20
_NO_INPUT_MESSAGE = "no input: give a file or pipe one to standard input (see --help)"


def describe_path(path: str) -> str:
    """Return the name of the input `path` for error messages."""
    return "standard input" if path == STANDARD_STREAM else path


def get_file_stem(path: str) -> str:
    """Return the file name of `path` without FITS and compression suffixes; "stdin" for a pipe."""
    if path == STANDARD_STREAM or re.fullmatch(r"/dev/stdin|/(dev|proc/\w+)/fd/\d+", path):
        return "stdin"
    return re.sub(r"(\.(fits?|fts|fz|gz))+$", "", Path(path).name, flags=re.IGNORECASE).strip()


@contextmanager
def open_input(path: str) -> Iterator[BinaryIO]:
    """Open the file or pipe `path`, or standard input for "-". The stream may not be seekable."""
    if path == STANDARD_STREAM and sys.stdin is None:
        raise UsageError(_NO_INPUT_MESSAGE)
    try:
        source = open(0 if path == STANDARD_STREAM else path, "rb", closefd=path != STANDARD_STREAM)  # noqa: SIM115
    except OSError as error:
        raise InputError(f"{describe_path(path)}: {error.strerror}") from error
    with source, _set_error_filename(describe_path(path)):
        if source.isatty():
            raise UsageError(_NO_INPUT_MESSAGE)
        _enlarge_pipe(source)
        if not source.peek(1):
            hint = "; check the stage before it for an error" if path == STANDARD_STREAM else ""
            raise InputError(f"{describe_path(path)}: empty{hint}")
        yield source


@contextmanager
def open_temporary_file() -> Iterator[BinaryIO]:
    """Open an unlinked temporary file for writing, which no signal can leave on disk."""
    with tempfile.TemporaryFile(buffering=0) as file:
        name = f"a temporary file in {tempfile.gettempdir()} (set TMPDIR to change it)"
        with _open_writer(file.fileno(), name) as stream:
            yield stream


@contextmanager
def preallocate_file(file: BinaryIO, size: int) -> Iterator[None]:
    """Allocate the page cache for `file` up to `size` in a second thread, while the caller writes.

    Page allocation is most of the cost of spooling a large stream.
    """
    start, descriptor = file.tell(), file.fileno()
    # Major device 0 may be a network file system, where read-ahead is expensive.
    is_local = sys.platform == "linux" and os.major(os.fstat(descriptor).st_dev) != 0
    if size - start < 16 * _BUFFER_SIZE or THREADS.get() < 2 or not is_local:
        yield
        return

    def prefetch_pages() -> None:
        with suppress(OSError):  # the caller's writes report the error
            for offset in range(size - 4 * _BUFFER_SIZE, start, -4 * _BUFFER_SIZE):
                os.posix_fadvise(descriptor, offset, 4 * _BUFFER_SIZE, os.POSIX_FADV_WILLNEED)

    with suppress(OSError):
        os.ftruncate(descriptor, size)
    prefetch_thread = threading.Thread(target=prefetch_pages)
    prefetch_thread.start()
    try:
        yield
    finally:
        prefetch_thread.join()
    os.ftruncate(descriptor, file.tell())


@contextmanager
def reopen_for_reading(file: BinaryIO) -> Iterator[BinaryIO]:
    """Open a read-only stream at the start of the regular `file`."""
    file.flush()
    with open(file.fileno(), "rb", closefd=False) as reader:  # noqa: PTH123
        reader.seek(0)
        yield reader


@contextmanager
def spool_stream(source: BinaryIO, limit: int, name: str) -> Iterator[BinaryIO]:
    """Copy the remainder of `source`, at most `limit` bytes, to a seekable temporary file."""
    with open_temporary_file() as spool_file:
        while block := source.read(_BUFFER_SIZE):
            spool_file.write(block)
            if spool_file.tell() > limit:
                raise InputError(f"{name}: larger than the limit of {limit >> 20} MiB")
        with reopen_for_reading(spool_file) as reader:
            yield reader


@contextmanager
def open_output(path: str, *, binary: bool = False, spooled: bool = True) -> Iterator[BinaryIO]:
    """Open a stream whose bytes reach `path` only if the `with` block succeeds.

    A regular file is written to a sibling path and renamed. A pipe or device is written at the end
    if `spooled`, else immediately, which suits only formats whose readers detect truncation.
    `binary` output to a terminal is rejected.
    """
    if not path:
        raise UsageError("the output path is empty")
    if path != STANDARD_STREAM and _is_replaceable(path):
        with _open_atomic_output(path) as stream:
            yield stream
        return
    if path == STANDARD_STREAM and sys.stdout is None:
        raise UsageError("standard output is closed; use -o FILE")
    target, name = (1, "standard output") if path == STANDARD_STREAM else (path, path)
    # Append mode: reopening /dev/stdout must not truncate a file that the shell appends to.
    with _open_writer(target, name, "a") as stream:
        if binary and stream.isatty():
            raise UsageError("the output is binary: redirect it, pipe it, or use -o FILE")
        _enlarge_pipe(stream)
        if not spooled:
            yield stream
            return
        with open_temporary_file() as spool_file:
            yield spool_file
            with reopen_for_reading(spool_file) as reader:
                shutil.copyfileobj(reader, stream, _BUFFER_SIZE)


@contextmanager
def _set_error_filename(name: str) -> Iterator[None]:
    """Attach `name` to any OSError that has no filename, as errors on open files do not."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or name
        raise


class _NamedFile(io.FileIO):
    display_name = ""

    def write(self, data: Any) -> int:
        with _set_error_filename(self.display_name):
            return super().write(data)

    def close(self) -> None:
        with _set_error_filename(self.display_name):  # NFS reports a full disk only on close
            super().close()


def _open_writer(target: int | str | Path, name: str, mode: str = "w") -> BinaryIO:
    is_descriptor = isinstance(target, int)
    try:
        file = _NamedFile(target, "w" if is_descriptor else mode, closefd=not is_descriptor)
    except OSError as error:
        error.filename = name
        raise
    file.display_name = name
    return io.BufferedWriter(file)


def _enlarge_pipe(stream: BinaryIO) -> None:
    """Raise a Linux pipe's capacity from 64 KiB to 1 MiB, which saves most context switches."""
    if sys.platform == "linux":
        with suppress(OSError):  # not a pipe, or the user's pipe quota is exhausted
            fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, _BUFFER_SIZE)


def _is_replaceable(path: str) -> bool:
    # /dev/stdout may resolve to a regular file that the shell has open for appending.
    if path.startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")) or path.endswith("/"):
        return False
    return not Path(path).exists() or Path(path).is_file()


@contextmanager
def _open_atomic_output(path: str) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    if target.exists() and not os.access(target, os.W_OK):  # rename ignores the file's mode
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    partial_path = target.with_name(f".dia-{os.urandom(6).hex()}.part")
    PARTIAL_FILES.add(partial_path)
    try:
        with _open_writer(partial_path, path, "x") as stream:
            if target.exists():
                with suppress(OSError):  # some network file systems do not support chmod
                    partial_path.chmod(stat.S_IMODE(target.stat().st_mode))
            yield stream
        try:
            partial_path.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from error
    finally:
        with suppress(OSError):
            partial_path.unlink()
        PARTIAL_FILES.discard(partial_path)
