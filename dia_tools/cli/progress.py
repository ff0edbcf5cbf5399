"""A progress bar on standard error, shown only on a terminal."""

import sys
from collections.abc import Iterable, Iterator

import click


def show_progress[Item](
    iterable: Iterable[Item], label: str, length: int | None = None
) -> Iterator[Item]:
    """Yield the items of `iterable` with a progress bar; `length` is required if it is unsized."""
    hidden = not sys.stderr.isatty()
    with click.progressbar(
        iterable, length=length, label=label, file=sys.stderr, show_pos=True, hidden=hidden
    ) as bar:
        yield from bar
