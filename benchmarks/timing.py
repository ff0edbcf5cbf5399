"""Wall time and peak memory of shell commands."""

import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

BIN = Path(sys.executable).parent  # the installed commands, as users run them


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float  # peak resident memory: the larger of one process's and the pipeline's total


def time_command(command, directory):
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    log = directory / "log"
    with log.open("wb") as log_stream:
        start = time.perf_counter()
        process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=directory,
            env=environment,
            stdout=log_stream,
            stderr=log_stream,
        )
        stop_event, memory_samples = threading.Event(), [0]
        sampler = threading.Thread(
            target=_sample_memory, args=(process.pid, stop_event, memory_samples)
        )
        sampler.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        stop_event.set()
        sampler.join()
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"failed: {command}\n{log.read_text()[-2000:]}")
    return Timing(seconds, max(usage.ru_maxrss / 1024, *memory_samples))


def time_interleaved(commands, directory, repeats):
    """Return the median time and peak memory of each command, interleaved to cancel drift."""
    runs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            for output in directory.glob("out*"):
                output.unlink()
            runs[name].append(time_command(command, directory))
    return {
        name: Timing(median(t.seconds for t in timings), max(t.megabytes for t in timings))
        for name, timings in runs.items()
    }


def _sample_memory(shell_pid, stop_event, memory_samples):
    while not stop_event.wait(0.1):
        try:
            children = Path(f"/proc/{shell_pid}/task/{shell_pid}/children").read_text().split()
            pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in children)
        except OSError:  # a stage has exited, or this is not Linux
            continue
        memory_samples.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
