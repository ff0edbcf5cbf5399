import re
from pathlib import Path

import numpy as np

from dia_tools.io.tables import read_table

DOCS = Path(__file__).parents[2] / "docs"


def read_shell_examples(page):
    return re.findall(r"^```sh\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S)


def test_tutorial_recovers_true_light_curves(shell, tmp_path):
    shell("set -e\n" + "".join(read_shell_examples("tutorial.md")), forked=True)
    curves = read_table(tmp_path / "season/lightcurves.csv")
    truth = read_table(tmp_path / "frames/truth.csv")
    distances = np.hypot(*(3600 * (truth[n][:, None] - curves[n]) for n in ("ra", "dec")))
    distances[truth["image_id"][:, None] != curves["image_id"]] = np.inf
    measured = curves.take(distances.argmin(axis=1))
    is_bright = truth["snr_ideal"] > 10
    assert is_bright.sum() > 15 and distances.min(axis=1)[is_bright].max() < 0.7  # one pixel
    error = np.hypot(measured["mag_err"], 0.01)
    assert np.abs((measured["mag"] - truth["mag"]) / error)[is_bright].max() < 4
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert "data:image/png" in (tmp_path / "season/report.html").read_text("utf-8")


def test_bash_completes_options_and_choices(shell):
    script = (
        read_shell_examples("completion.md")[0]
        + """
        complete_last() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
            $(complete -p "$1" | awk '{print $(NF - 1)}') "$1"
            echo "${COMPREPLY[@]}"
        }
        source ~/.local/share/bash-completion/completions/dia-phot
        complete_last dia-phot --rad
        complete_last dia-phot --coordinates s
    """
    )
    script = re.sub(r"\$\(compgen .*\)", "dia-phot", script)
    assert shell(f"export HOME=$PWD\n{script}").stdout == b"--radec\nsky\n"
