"""Stub pipeline commands, so that the recipes can be tested without image processing.

A stub frame is one line of text. The texts `bad`, `unrelated`, `crash` and `slow` select the
corresponding behavior of dia-subtract.
"""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STUB_SCRIPTS = {
    "dia-subtract": r"""
        out=/dev/stdout; [ "$1" != -o ] || { out=$2; shift 2; }
        new=${*: -1}; printf '%s\0' "$@" > "$STATE/arguments"
        echo "subtract $(cat "$new" 2>&1)" >> "$STATE/calls"
        touch "$STATE/running.$$"; trap 'rm "$STATE/running.$$"' EXIT; sleep "${PAUSE:-0}"
        echo "$(ls "$STATE" | grep -c running) ${OMP_NUM_THREADS:-unset}" >> "$STATE/load"
        case $(cat "$new" 2> /dev/null || echo bad) in
            bad) echo "dia-subtract: $new: not a FITS file" >&2; exit 1 ;;
            unrelated) echo "dia-subtract: no stars match" >&2; exit 3 ;;
            crash) kill -SEGV $$ ;;
            slow) touch "$STATE/waiting"; while [ -e "$STATE/hold" ]; do sleep 0.02; done ;;
        esac
        cat "$new" > "$out"
    """,
    "dia-detect": r"""
        read -r frame || { echo "dia-detect: standard input: empty" >&2; exit 1; }
        printf 'image_id,id\n%s,1\n' "$frame"
        [ ! -e "$STATE/kill-detect" ] || kill -KILL $$
        printf '%s,2\n' "$frame"
    """,
    "dia-features": "cat",
    "dia-classify": r"""
        model=bundled; [ "$1" = -o ] || { model=$(cat "${1#--model=}"); shift; }
        echo "classify $(sed -n '2s/,.*//p' "$3")" >> "$STATE/calls"
        sed "1s/$/,model_id/; 2,\$s/$/,$model/" "$3" > "$2"
    """,
}


class Project:
    """A user's directory with a copy of the Makefile and stub commands on PATH."""

    def __init__(self, directory, shell_in):
        self.directory, self.state_directory, self._shell = (
            directory / "work",
            directory / "state",
            shell_in,
        )
        self.stub_directory = directory / "bin"
        for path in (self.directory, self.state_directory, self.stub_directory):
            path.mkdir()
        for name, body in STUB_SCRIPTS.items():
            self.write_stub(name, body)
        self.write_files(
            {"Makefile": (ROOT / "examples/batch/Makefile").read_text(), "ref.fits": "ref"}
        )

    def write_stub(self, name, body):
        (self.stub_directory / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (self.stub_directory / name).chmod(0o755)

    def write_files(self, files):
        for name, text in files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).write_bytes(os.fsencode(text + "\n"))

    def write_frames(self, *texts):
        """Write one frame per text under nights/."""
        self.write_files({f"nights/{text}.fits": text for text in texts})

    def run(self, line, status=0):
        variables = f"PATH='{self.stub_directory}':$PATH STATE='{self.state_directory}'"
        setup = f"unset MAKEFLAGS MAKELEVEL; export {variables}"
        return self._shell(f"{setup}; {line}", self.directory, status=status)

    def run_make(self, arguments="", status=0):
        return self.run(f"make NIGHTS=nights REFERENCES=ref.fits {arguments}", status)

    def pop_calls(self):
        """Return the sorted stub invocations since the previous call, and clear the log."""
        log = self.state_directory / "calls"
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return sorted(lines)

    def read_table(self, name="candidates.csv"):
        return (self.directory / "dia-out" / name).read_text()


@pytest.fixture
def project(tmp_path, shell_in):
    return Project(tmp_path, shell_in)
