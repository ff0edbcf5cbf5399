"""dia-batch."""

import shlex
from collections.abc import Sized
from pathlib import Path
from typing import Any

import click

from dia_tools.cli.command import INPUT, OUTPUT, command
from dia_tools.core.errors import InputError, UsageError
from dia_tools.core.threads import THREADS

EXAMPLES = """
# Write the Makefile, which calls the other actions; process a manifest or a directory tree
dia-batch makefile -o Makefile
make -j MANIFEST=pairs.csv
make -j NIGHTS=nights REFERENCES=refs SUBTRACT='--method bramich' MODEL=ours.npz
# One series, with the outputs of dia-series
make -j NIGHTS=frames REFERENCES=auto SERIES='--stars --bin'
# The same work as a SLURM job array
make slurm MANIFEST=pairs.csv SBATCH='--time=10 --mem=2G'
"""


class ShellWords(click.ParamType):
    """A string of arguments with shell quoting and no expansion."""

    name = "options"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return shlex.split(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


@command("dia-batch", examples=EXAMPLES)
@click.argument(
    "action", type=click.Choice(["makefile", "plan", "lock", "merge", "cores"]), metavar="ACTION"
)
@click.argument("command_arguments", nargs=-1, metavar="[-- COMMAND...]")
@click.option(
    "-o",
    "--output",
    type=OUTPUT,
    default="-",
    metavar="PATH",
    help="The work directory, or the Makefile.",
)
@click.option(
    "--manifest",
    type=INPUT,
    metavar="CSV",
    help="Pairs in the columns ref and new, with paths relative to the manifest. Columns such as "
    "new_mask or ref_gain set dia-subtract's options of those names.",
)
@click.option(
    "--nights", default="", metavar="DIR", help="Every FITS file under DIR is a new frame."
)
@click.option(
    "--references",
    default="",
    metavar="PATH",
    help="One reference for all of --nights, or a directory in which FIELD.fits matches the "
    "frames whose file or directory name begins with FIELD.",
)
@click.option("--subtract", type=ShellWords(), default="", help="Options of dia-subtract.")
@click.option("--detect", type=ShellWords(), default="", help="Options of dia-detect.")
@click.option("--classify", type=ShellWords(), default="", help="Options of dia-classify.")
@click.option("--model", type=INPUT, metavar="FILE", help="Classify with this model.")
@click.option("--keep-differences", is_flag=True, help="Keep each pair's difference.fits.")
@click.option(
    "--series",
    type=ShellWords(),
    help="Process the frames as one dia-series, with these options; they may be empty.",
)
def main(
    action: str,
    command_arguments: tuple[str, ...],
    output: str,
    manifest: str | None,
    nights: str,
    references: str,
    subtract: list[str],
    detect: list[str],
    classify: list[str],
    model: str | None,
    keep_differences: bool,
    series: list[str] | None,
) -> None:
    """Process many pairs into one candidate table, or one series, with Make or SLURM.

    \b
    ACTION is one of:
      makefile  write the Makefile to copy or include; it calls the other actions
      plan      create or update a work directory in which to run `make`
      lock      fail if another run is using that directory
      merge     write that directory's candidates.csv, pairs.csv and failures.csv
      cores     print the number of available cores

    plan and lock then run COMMAND, if given, and hold the directory's lock until it exits.
    """
    from dia_tools.batch.lock import execute_command, lock_directory

    if command_arguments and action not in ("plan", "lock"):
        raise UsageError(f"{action}: unexpected argument '{command_arguments[0]}'")
    if action == "cores":
        click.echo(THREADS.get())
    elif action == "makefile":
        _write_makefile(output)
    elif output in ("-", ""):
        raise UsageError("-o must name the work directory")
    elif action == "lock":
        lock_directory(Path(output))
    elif action == "merge":
        from dia_tools.batch.work_directory import merge_results

        for failure in merge_results(Path(output)):
            click.echo(f"dia-batch: skipped: {''.join(filter(str.isprintable, failure))}", err=True)
    else:
        if bool(manifest) == bool(nights) or bool(nights) != bool(references):
            raise UsageError("set either MANIFEST, or both NIGHTS and REFERENCES")
        if model and not Path(model).is_file():
            raise InputError(f"{model}: no such file")
        from dia_tools.batch import pairs, work_directory

        model_option = [f"--model={Path(model).absolute()}"] if model else []
        options = work_directory.StageOptions(
            subtract, detect, classify + model_option, keep_differences
        )
        if series is None:
            jobs = (
                pairs.read_manifest(manifest)
                if manifest
                else pairs.find_night_pairs(nights, references)
            )
            _require_frames(jobs, manifest or nights)
            if count := work_directory.write_plan(Path(output), jobs, options):
                click.echo(
                    f"dia-batch: deleted the results of {count} pairs no longer listed", err=True
                )
        elif classify:
            raise UsageError("CLASSIFY does not apply to a series; use MODEL")
        else:
            ref, frames = pairs.list_series_frames(manifest, nights, references)
            _require_frames(frames, manifest or nights)
            series += [
                *subtract,
                *detect,
                *model_option,
                *["--keep-differences"] * keep_differences,
            ]
            work_directory.write_series_plan(Path(output), series, ref, frames)
    if command_arguments:
        execute_command(command_arguments)


def _require_frames(frames: Sized, source: str) -> None:
    if not len(frames):
        raise InputError(f"{source}: contains no frames")


def _write_makefile(output: str) -> None:
    from importlib.resources import files

    from dia_tools.io.streams import open_output

    text = files("dia_tools.batch").joinpath("dia.mk").read_bytes()
    if output != "-" and Path(output).is_file() and Path(output).read_bytes() not in (b"", text):
        raise UsageError(f"{output}: exists; write to dia.mk and add the line: include dia.mk")
    with open_output(output) as output_stream:
        output_stream.write(text)
