"""Run commands in forked children of a server process that has already imported the libraries.

This avoids start-up, which dominates small cases. Each child has memory and time limits.
`Launcher.run` starts one command; shell lines and Make reach the server through `client.py`.
"""

import atexit
import functools
import gc
import importlib
import marshal
import os
import pkgutil
import resource
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.client import send_request

ROOT = Path(__file__).parents[2]
MEMORY_BYTES = 2**30
CPU_SECONDS = 20
WALL_SECONDS = 120
ENVIRONMENT = {
    **dict.fromkeys(("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "OMP_NUM_THREADS"), "1"),
    "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests"))),
}
PRELOADED_LIBRARIES = "astropy.wcs", "galsim", "astroalign"
_MAX_REQUEST_BYTES, _MAX_DESCRIPTORS = 2**20, 64


@dataclass(frozen=True)
class ProcessResult:
    status: int  # the negated signal number if killed by a signal
    stdout: bytes
    stderr: str
    cpu_seconds: float


class Launcher:
    """A fork server. The `dia-*` and `python` executables in `bin_directory` are its clients."""

    def __init__(self, *preloaded):
        self._directory = tempfile.TemporaryDirectory()
        self.bin_directory = Path(self._directory.name)
        interpreter = Path(sys.executable).resolve()  # a shebang cannot quote the checkout's path
        source = Path(__file__).with_name("client.py").read_text()
        (self.bin_directory / "python").write_text(f"#!{interpreter} -IS\n{source}")
        (self.bin_directory / "python").chmod(0o755)
        for path in ROOT.glob("bin/dia-*"):
            (self.bin_directory / path.name).symlink_to("python")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(str(self.bin_directory / "socket"))
            listener.listen()
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), *preloaded],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env=os.environ | ENVIRONMENT,
            )

    def run(self, line, directory, stdin=b"", max_file_bytes=None):
        """Run the shell-quoted command `line` in `directory`; `max_file_bytes` is RLIMIT_FSIZE."""
        with ExitStack() as stack:
            streams = [stack.enter_context(tempfile.NamedTemporaryFile()) for _ in range(3)]
            Path(streams[0].name).write_bytes(stdin)
            status, cpu_seconds = send_request(
                str(self.bin_directory),
                dict(enumerate(stream.fileno() for stream in streams)),
                arguments=shlex.split(line),
                directory=str(directory),
                environment={},
                max_file_bytes=max_file_bytes,
            )
            stdout, stderr = (Path(stream.name).read_bytes() for stream in streams[1:])
        return ProcessResult(status, stdout, stderr.decode(errors="replace"), cpu_seconds)

    def close(self):
        self._server.communicate()
        self._directory.cleanup()


@functools.cache
def get_shared_launcher():
    launcher = Launcher()
    atexit.register(launcher.close)
    return launcher


def _serve_requests(listener, preloaded):
    """Fork a child for each connection to `listener`, until standard input is closed."""
    modules = [module.name for module in pkgutil.walk_packages([f"{ROOT}/dia_tools"], "dia_tools.")]
    for name in (*modules, *PRELOADED_LIBRARIES, *preloaded):
        importlib.import_module(name)
    # The first galaxy tabulates two Fourier transforms, which every child then inherits.
    simulate = sys.modules["dia_tools.simulate"]
    simulate.simulate_pair(simulate.Config(size=64, stars=0, galaxies=5, transients=0))
    gc.freeze()
    children = {}  # read end of a pipe that closes when the child exits: its pid and connection
    while sys.stdin not in (ready := select.select([sys.stdin, listener, *children], [], [])[0]):
        for descriptor in children.keys() & ready:
            child_pid, connection = children.pop(descriptor)
            os.close(descriptor)
            _, status, usage = os.wait4(child_pid, 0)
            reply = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
            with connection, suppress(BrokenPipeError):  # the client may have been killed
                connection.send(marshal.dumps(reply))
        if listener in ready:
            connection, _ = listener.accept()
            read_end, write_end = os.pipe()
            if not (child_pid := os.fork()):
                os._exit(_run_child(connection))
            os.close(write_end)
            children[read_end] = child_pid, connection


def _run_child(connection):
    """Run the request on `connection` in this process, and return its exit status."""
    try:
        message, descriptors, *_ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, _MAX_DESCRIPTORS)
        numbers, request = marshal.loads(message)
        for descriptor, number in zip(descriptors, numbers, strict=True):
            os.dup2(descriptor, number)
            os.close(descriptor)
        _run_command(**request)
        return 0
    except SystemExit as exit_request:
        return exit_request.code or 0
    except BaseException:
        traceback.print_exc()
        return 99
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def _run_command(arguments, directory, environment, max_file_bytes=None):
    """Run `arguments`, which are a dia command or `python -m MODULE ...`."""
    os.chdir(directory)
    os.environ.update(environment)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    signal.alarm(WALL_SECONDS)
    if arguments[:2] == ["python", "-m"]:
        sys.argv = arguments[2:]
        runpy.run_module(arguments[2], run_name="__main__", alter_sys=True)
    else:
        module = arguments[0].replace("dia-import", "dia-import_").replace("dia-", "dia_tools.cli.")
        importlib.import_module(module).main(arguments[1:])


if __name__ == "__main__":
    _serve_requests(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
