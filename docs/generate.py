"""Generate man/man1/*.1 from the commands' help and docs/columns.md from the column registry."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

import click

from dia_tools import __version__, cli
from dia_tools.core.columns import SECTIONS

ROOT = Path(__file__).resolve().parent.parent
EXIT_STATUSES = {
    0: "Success, even if there are no candidates.",
    1: "Bad input: a file is missing, damaged, ambiguous or of the wrong kind.",
    2: "Usage error.",
    3: "The data cannot support a reliable result.",
    70: "A bug in dia-tools. DIA_TRACEBACK=1 shows the traceback.",
}
COLUMNS_INTRODUCTION = """# Columns

<!-- Written by `make docs` from dia_tools/core/columns/. -->

Every column that the commands read or write. Pixel positions are 1-based, on the new frame's grid.
A missing value is an empty cell. [tables.md](tables.md) has the rules for the files.
"""


def load_commands() -> dict[str, click.Command]:
    """Return the commands in dia_tools.cli by name."""
    names = [module.name for module in pkgutil.iter_modules(cli.__path__)]
    entry_points = [
        getattr(importlib.import_module(f"{cli.__name__}.{n}"), "main", None) for n in names
    ]
    return {str(main.name): main for main in entry_points if isinstance(main, click.Command)}


def render_pages() -> dict[Path, str]:
    """Return the text of every generated file by path."""
    commands = load_commands()
    manuals = {
        ROOT / "man" / "man1" / f"{name}.1": "\n".join(_render_man_page(command, sorted(commands)))
        + "\n"
        for name, command in commands.items()
    }
    return {**manuals, ROOT / "docs" / "columns.md": "\n".join(_render_columns_page()) + "\n"}


def _render_man_page(command: click.Command, command_names: list[str]) -> Iterator[str]:
    name = str(command.name)
    context = click.Context(command, info_name=name, **command.context_settings)
    paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
    summary = " ".join(paragraphs[0].split()).removesuffix(".")
    yield f'.TH {name.upper()} 1 "" "dia-tools {__version__}" "dia-tools manual"'
    yield from (".nh", ".ad l", ".SH NAME")
    yield rf"{_escape_roff(name)} \- {_escape_roff(summary[:1].lower() + summary[1:])}"
    yield from (".SH SYNOPSIS", f".B {_escape_roff(name)}")
    yield _escape_roff(" ".join(command.collect_usage_pieces(context)))
    yield ".SH DESCRIPTION"
    for index, paragraph in enumerate(paragraphs):
        yield from [".PP"] * (index > 0)
        if paragraph.startswith("\b"):  # click's marker for preformatted text
            yield from (".nf", *map(_escape_roff, paragraph.splitlines()[1:]), ".fi")
        else:
            yield _escape_roff(" ".join(paragraph.split()))
    yield ".SH OPTIONS"
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            flags = re.sub(r"(?<![^ ])(\\-[^ ,]+)", r"\\fB\1\\fR", _escape_roff(record[0]))
            yield from (".TP", flags, _escape_roff(" ".join(record[1].split())))
    yield ".SH EXAMPLES"
    yield from _render_examples(command.epilog or "")
    yield ".SH EXIT STATUS"
    for status, meaning in EXIT_STATUSES.items():
        yield from (".TP", f".B {status}", meaning)
    yield ".SH SEE ALSO"
    yield ",\n".join(f".BR {_escape_roff(other)} (1)" for other in command_names if other != name)


def _render_examples(epilog: str) -> Iterator[str]:
    lines = [line.strip() for line in epilog.partition("Examples:\n")[2].splitlines()]
    for index, line in enumerate(lines):
        if not line.startswith("#"):
            yield from (".RS 4", ".EX", _escape_roff(line), ".EE", ".RE")
            continue
        yield from [".PP"] * (index > 0 and not lines[index - 1].startswith("#"))
        yield _escape_roff(line.lstrip("# "))


def _escape_roff(text: str) -> str:
    """Return `text` as ASCII, with roff's control and typographic characters escaped."""
    escapes = {"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", "~": r"\(ti", "^": r"\(ha"}
    escaped = "".join(escapes.get(c, c) if c.isascii() else rf"\[u{ord(c):04X}]" for c in text)
    return r"\&" + escaped if escaped.startswith(".") else escaped


def _render_columns_page() -> Iterator[str]:
    yield COLUMNS_INTRODUCTION.rstrip()
    for section in SECTIONS:
        yield from ("", f"## {section.TITLE}", "")
        yield from ("| Column | Unit | Format | Meaning |", "|---|---|---|---|")
        for column in section.COLUMNS:
            format_name = {"s": "text", "d": "integer"}.get(column.format, f"`%{column.format}`")
            cells = (f"`{column.name}`", column.unit, format_name, column.meaning)
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    generated = render_pages()
    for stale_path in set(ROOT.glob("man/man1/*.1")) - set(generated):
        stale_path.unlink()
    for path, text in generated.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
