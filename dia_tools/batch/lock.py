"""Mutual exclusion of runs in one work directory."""

import fcntl
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from dia_tools.core.errors import UsageError


def lock_directory(directory: Path) -> None:
    """Lock `directory` until this process and all its descendants have exited.

    The kernel releases the lock with the last descriptor, so a killed run leaves no stale lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    os.set_inheritable(descriptor, True)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(f"{directory}: locked by another run; wait, or set another OUT") from None
    except OSError as error:
        raise OSError(error.errno, f"cannot lock: {error.strerror}", str(directory)) from None


def execute_command(arguments: Sequence[str]) -> NoReturn:
    """Replace this process with the command `arguments`, which inherits the lock."""
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores both at start-up
        signal.signal(signal_number, signal.SIG_DFL)
    os.execvp(arguments[0], list(arguments))
