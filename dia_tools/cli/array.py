"""dia-array."""

from pathlib import Path

import click

from dia_tools.cli.batch import ShellWords
from dia_tools.cli.command import OUTPUT, Command, command

EXAMPLES = """
# A dia-batch work directory, 20 pairs per task; rerun to retry failed tasks
dia-array -o out/slurm --per-task 20 --sbatch '--time=30 --mem=2G' -- -C out
# List the pending targets
dia-array --list -- -C out
"""
_COUNT = click.IntRange(min=1)


class ArrayCommand(Command):
    """A command that inserts the words of --options before the Make arguments."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        text = self.make_parser(ctx).parse_args(list(args))[0].get("options")
        extra_options = ShellWords().convert(text, None, ctx) if isinstance(text, str) else []
        end = args.index("--") if "--" in args else len(args)
        return super().parse_args(ctx, [*args[:end], *extra_options, *args[end:]])


@command("dia-array", examples=EXAMPLES, cls=ArrayCommand)
@click.argument("make_arguments", nargs=-1, metavar="[-- MAKE_ARGUMENT...]")
@click.option(
    "-o",
    "--output",
    type=OUTPUT,
    default="slurm",
    metavar="DIR",
    help="Keep each submission's scripts and logs in DIR. Default: slurm.",
)
@click.option("--sbatch", type=ShellWords(), default="", help="Options of sbatch, for every job.")
@click.option(
    "--merge-sbatch", type=ShellWords(), default="", help="Extra options for the merge job."
)
@click.option("--per-task", type=_COUNT, default=1, metavar="N", help="Minimum targets per task.")
@click.option(
    "--max-tasks",
    type=_COUNT,
    metavar="N",
    help="Maximum task count. Default: the cluster's MaxArraySize.",
)
@click.option("--max-running", type=_COUNT, metavar="N", help="Maximum concurrent tasks.")
@click.option(
    "--list", "list_only", is_flag=True, help="Print the unfinished targets; submit nothing."
)
@click.option("--check", is_flag=True, help="Fail if DIR has jobs in the queue; submit nothing.")
@click.option(
    "--options",
    expose_value=False,
    metavar="OPTIONS",
    help="Further dia-array options in one argument, quoted as in a shell; for Makefiles.",
)
def main(
    make_arguments: tuple[str, ...],
    output: str,
    sbatch: list[str],
    merge_sbatch: list[str],
    per_task: int,
    max_tasks: int | None,
    max_running: int | None,
    list_only: bool,
    check: bool,
) -> None:
    """Run a Makefile as a SLURM job array, and print the ID of the merge job.

    The Makefile's goal "tasks" must print independent target files, one per line. Missing and
    outdated targets are distributed over the array's tasks, so a resubmission repeats only failed
    work. A merge job then builds the default goal if all targets are up to date.
    """
    from dia_tools.batch import slurm

    if check:
        slurm.check_no_queued_jobs(Path(output))
        return
    if list_only:
        for target in slurm.list_pending_targets(make_arguments):
            click.echo(target)
        return
    options = slurm.SubmitOptions(sbatch, merge_sbatch, per_task, max_tasks, max_running)
    result = slurm.submit_array(Path(output), make_arguments, options)
    array = (
        f"array {result.array_job} of {result.task_count} tasks" if result.array_job else "no tasks"
    )
    message = f"dia-array: {array}; merge job {result.merge_job}; logs in {result.directory}"
    click.echo(message, err=True)
    click.echo(result.merge_job)
