"""Shared command behavior: options, argument checks, exit statuses, errors, the history line.

This module and the top level of each command module must not import numpy, to keep `--help` fast.
"""

import gc
import math
import os
import re
import shlex
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import click

from dia_tools import __version__
from dia_tools.core.errors import DiaError, DiaWarning, UsageError
from dia_tools.core.threads import THREADS, get_default_thread_count

BUG_STATUS = 70  # EX_SOFTWARE
_OUT_OF_MEMORY = "out of memory; raise the memory limit or split the input"
# Allocation failure messages of OpenCV, C++, threading and the dynamic loader.
_ALLOCATION_ERROR = re.compile(
    "Insufficient memory|bad_alloc|start new thread|failed to map segment"
)
_COMPRESSED_FITS = re.compile(r"\.(fits?|fts)\.(gz|bz2|xz|z)$", re.IGNORECASE)
_MAX_HEADER_CARDS = 36_000

# Two instances, because the argument checks identify a parameter's role by its type.
INPUT = click.Path(allow_dash=True, readable=False)
OUTPUT = click.Path(allow_dash=True, readable=False)

output_option = click.option(
    "-o",
    "--output",
    type=OUTPUT,
    default="-",
    metavar="FILE",
    help="Write atomically to FILE instead of standard output.",
)


class Command(click.Command):
    """A click command with Unix exit statuses, signal handling and one-line error messages."""

    def main(self, args: Sequence[str] | None = None, *_: Any, **__: Any) -> NoReturn:
        # Tiles are processed in parallel; library thread pools would oversubscribe the CPUs.
        for variable in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):
            os.environ[variable] = "1"
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU):
            if signal.getsignal(signal_number) is not signal.SIG_IGN:
                signal.signal(signal_number, _handle_signal)
        if not sys.warnoptions:
            warnings.simplefilter("ignore")
        warnings.simplefilter("default", DiaWarning)
        warnings.formatwarning = lambda message, *_, **__: f"{self.name}: {message}\n"
        # Start-up dominates small jobs, and the default threshold spends 10% of it in collections.
        gc.set_threshold(200_000)
        # Freeing a large block raises glibc's mmap threshold, so tile buffers are reused.
        bytes(30 << 20)
        try:
            status = super().main(args, self.name, standalone_mode=False)
            gc.freeze()
            sys.exit(status)
        except click.ClickException as error:
            self._exit_with_error(f"{error.format_message()} (see --help)", error.exit_code)
        except DiaError as error:
            self._exit_with_error(str(error), error.status)
        except OSError as error:
            self._exit_with_error(f"{error.filename or 'output'}: {error.strerror or error}", 1)
        except MemoryError:
            self._exit_with_error(_OUT_OF_MEMORY, 1)
        except Exception as error:
            if os.environ.get("DIA_TRACEBACK"):
                raise
            if _ALLOCATION_ERROR.search(str(error)):
                self._exit_with_error(_OUT_OF_MEMORY, 1)
            self._exit_with_error(_format_bug_report(error), BUG_STATUS)

    def invoke(self, ctx: click.Context) -> None:
        THREADS.set(ctx.params.pop("threads") or get_default_thread_count())
        ctx.meta["force"] = ctx.params.pop("force", True)
        _reject_nan(ctx)
        _check_standard_streams(ctx)
        _check_output_paths(ctx)
        import logging

        logging.disable(logging.WARNING)  # astropy logs INFO messages to standard output
        try:
            super().invoke(ctx)
            _close_stdout()
        except BrokenPipeError:
            # The consumer closed the pipe (`| head`); if it failed, it reports its own error.
            os._exit(0)

    def _exit_with_error(self, message: str, status: int) -> NoReturn:
        line = " ".join(message.split())
        click.echo(f"{self.name}: {''.join(filter(str.isprintable, line))}", err=True)
        sys.exit(status)


def command(
    name: str, examples: str, cls: type[Command] = Command
) -> Callable[[Callable[..., None]], Command]:
    """Return a decorator that turns a function into the command `name`.

    The function's docstring and `examples` (shell lines with # comments) form the help text and
    the man page.
    """

    def build_command(function: Callable[..., None]) -> Command:
        lines = [line.strip() for line in examples.strip().splitlines() if line.strip()]
        click_command = click.command(
            name,
            cls=cls,
            epilog="\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines),
            context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        )(function)
        # dia-hotpants keeps HOTPANTS's rule, and dia-array writes only into a directory.
        if cls is Command and any(p.type is OUTPUT for p in click_command.params):
            click.option(
                "--force", is_flag=True, help="Replace a FITS file that this command did not write."
            )(click_command)
        click.option(
            "--threads",
            type=click.IntRange(min=1),
            metavar="N",
            help="Threads to use. Default: the smallest of SLURM's allocation, OMP_NUM_THREADS "
            "and the CPU affinity.",
        )(click_command)
        click.version_option(__version__, message="%(prog)s (dia-tools) %(version)s")(click_command)
        return click_command

    return build_command


def split_names(text: str) -> list[str]:
    """Return the nonempty, stripped items of the comma-separated `text`."""
    return [name.strip() for name in text.split(",") if name.strip()]


def combine_options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return one decorator that adds `options` to a command, in that order."""
    return lambda function: reduce(lambda result, add: add(result), reversed(options), function)


def format_history_line() -> str:
    """Return the current command line without threads, outputs and directories, which do not
    affect the result."""
    ctx = click.get_current_context()
    arguments = [str(ctx.command.name)]
    for parameter, value in _iterate_parameters(ctx):
        source = ctx.get_parameter_source(str(parameter.name))
        if parameter.type is OUTPUT or source is click.core.ParameterSource.DEFAULT:
            continue
        if isinstance(parameter, click.Option):
            arguments.append(
                max(parameter.opts if value is not False else parameter.secondary_opts, key=len)
            )
        if not isinstance(value, bool):
            arguments.append(Path(value).name if parameter.type is INPUT else str(value))
    return shlex.join(arguments)


def _close_stdout() -> None:
    """Send EOF to the next pipeline stage without waiting for interpreter shutdown."""
    if sys.stdout is not None:
        sys.stdout.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _handle_signal(signal_number: int, _frame: object) -> None:
    """Remove partial outputs and re-raise `signal_number`, so that Make and the shell stop too.

    An exception is unreliable here: a library may catch it, and closing a full pipe would block.
    """
    for path in list(getattr(sys.modules.get("dia_tools.io.streams"), "PARTIAL_FILES", ())):
        with suppress(OSError):
            path.unlink()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # PID 1 in a container ignores the default action


def _format_bug_report(error: Exception) -> str:
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    last_frame = [frame for frame in frames if "dia_tools" in frame.filename][-1]
    return (
        f"internal error at {last_frame.filename.rpartition('dia_tools/')[2]}:{last_frame.lineno} "
        f"({type(error).__name__}: {str(error)[:200]}); DIA_TRACEBACK=1 prints the traceback"
    )


def _iterate_parameters(ctx: click.Context) -> Iterator[tuple[click.Parameter, Any]]:
    for parameter in ctx.command.params:
        value = ctx.params.get(str(parameter.name))
        is_sequence = parameter.multiple or parameter.nargs == -1
        for element in (value or ()) if is_sequence else (value,):
            if element is not None:
                yield parameter, element


def _reject_nan(ctx: click.Context) -> None:
    """Reject NaN, which passes click's range check because every comparison with it is false."""
    for parameter, value in _iterate_parameters(ctx):
        if isinstance(parameter.type, click.FloatRange) and math.isnan(value):
            raise click.BadParameter("nan is not a number.", ctx, parameter)


def _check_standard_streams(ctx: click.Context) -> None:
    """Reject two uses of standard input or output. An empty variadic input is standard input."""
    parameters = [p for p in ctx.command.params if p.nargs == -1 and not ctx.params[str(p.name)]]
    parameters += [parameter for parameter, value in _iterate_parameters(ctx) if value == "-"]
    for path_type, action in (INPUT, "come from standard input"), (OUTPUT, "go to standard output"):
        names = [p.get_error_hint(ctx) for p in parameters if p.type is path_type]
        if len(names) > 1:
            raise UsageError(f"{names[0]} and {names[1]} cannot both {action}")


def _check_output_paths(ctx: click.Context) -> None:
    """Reject an output file that is also an input or another output, or a protected FITS file."""
    values = list(_iterate_parameters(ctx))
    outputs = [value for parameter, value in values if parameter.type is OUTPUT and value != "-"]
    inputs = ["/dev/stdin"] + [value for parameter, value in values if parameter.type is INPUT]
    selections = [value for value in inputs if not os.path.lexists(value)]  # FILE[EXT] or FILE+N
    inputs += [value[: m.start()] for value in selections for m in re.finditer(r"\[|\+\d", value)]
    if ctx.params.get("output") == "-" and Path("/dev/stdout").is_file():
        outputs.append(os.path.realpath("/dev/stdout"))  # as in `>> input.csv`
    for index, output in enumerate(map(Path, outputs)):
        if output.exists() and not output.is_file():
            continue
        if os.path.realpath(output) in map(os.path.realpath, outputs[:index]):
            raise UsageError(f"{output}: named for two outputs")
        if output.exists() and any(Path(p).exists() and output.samefile(p) for p in inputs):
            raise UsageError(f"{output}: is also an input; choose another output path")
        check_replaceable(output)


def check_replaceable(path: Path) -> None:
    """Raise UsageError if `path` is a FITS file that the current command did not write."""
    ctx = click.get_current_context()
    if ctx.meta["force"] or not path.is_file():
        return
    if _read_fits_producer(path) not in (None, ctx.command.name):
        raise UsageError(
            f"{path}: is a FITS file that {ctx.command.name} did not write; choose another output "
            "path, or replace it with --force"
        )


def _read_fits_producer(path: Path) -> str | None:
    """Return the last command in the primary header of `path`; "" if none, None if not FITS."""
    with path.open("rb") as file:
        if not file.peek(9).startswith(b"SIMPLE  ="):
            return "" if _COMPRESSED_FITS.search(path.name) and file.peek(1) else None
        producer = ""
        for card in islice(iter(lambda: file.read(80), b""), _MAX_HEADER_CARDS):
            if card.startswith(b"END "):
                break
            if match := re.match(rb"DIACMD\d+ *= '([-\w]*)", card):
                producer = match[1].decode()
    return producer
