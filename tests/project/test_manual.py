import configparser
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from dia_tools.core.columns import SECTIONS
from docs import generate

COMMANDS = generate.load_commands()


def test_generated_pages_are_current():
    pages = generate.render_pages()
    stale = [p.name for p, text in pages.items() if not p.exists() or p.read_text("utf-8") != text]
    stale += [p.name for p in generate.ROOT.glob("man/man1/*") if p not in pages]
    assert not stale, "run `make docs`"


def test_every_command_is_installed_and_has_a_launcher():
    setup = configparser.ConfigParser()
    setup.read(generate.ROOT / "setup.cfg")
    scripts = setup["options.entry_points"]["console_scripts"].strip().splitlines()
    modules = {name: command.callback.__module__ for name, command in COMMANDS.items()}
    assert set(scripts) == {f"{name} = {module}:main" for name, module in modules.items()}
    assert {path.name for path in generate.ROOT.glob("bin/dia-*")} == set(COMMANDS)


def test_column_names_are_unique():
    names = Counter(column.name for section in SECTIONS for column in section.COLUMNS)
    assert [name for name, count in names.items() if count > 1] == []


def test_help_and_version_do_not_import_numpy():
    script = """
import contextlib, importlib, io, sys
for name in sys.argv[1:]:
    module = name.replace("dia-import", "dia-import_").replace("dia-", "dia_tools.cli.")
    main = importlib.import_module(module).main
    with contextlib.redirect_stdout(io.StringIO()) as output:
        for option in ("--help", "--version"):
            try:
                main([option])
            except SystemExit as error:
                assert not error.code, name
    assert "numpy" not in sys.modules, name
    for expected in (f"Usage: {name}", "Examples:", f"{name} (dia-tools) "):
        assert expected in output.getvalue(), (name, expected)
"""
    result = subprocess.run([sys.executable, "-c", script, *COMMANDS], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.skipif(not shutil.which("groff"), reason="needs groff")
def test_man_pages_render_without_warnings():
    pages = "".join(text for path, text in generate.render_pages().items() if path.suffix == ".1")
    line = ["groff", "-man", "-Tutf8", "-ww", "-P-cbou"]
    result = subprocess.run(line, input=pages, capture_output=True, encoding="utf-8")
    assert result.stderr == ""
    assert "dia-score candidates.csv --truth truth.csv --sweep" in result.stdout
