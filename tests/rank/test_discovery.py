import json
import re
import runpy
from pathlib import Path

import pytest
from harness.fixtures import parse_rows

ROOT = Path(__file__).parents[2]


def test_discovery_example_ranks_kilonova_first_and_reports_it(shell, tmp_path):
    examples = re.findall(
        r"^```sh\n(.*?)^```", (ROOT / "docs/discovery.md").read_text("utf-8"), re.M | re.S
    )
    shell(f"set -e; DIA='{ROOT}'\n" + "".join(examples), forked=True)
    rows = parse_rows((tmp_path / "ranked.csv").read_bytes())
    assert [(row["host_name"], row["veto_reason"]) for row in rows[:2]] == [
        ("Host of the kilonova", ""),
        ("Host of the young supernova", ""),
    ]
    assert {(row["veto_reason"], row["veto_name"]) for row in rows[2:]} == {
        ("before_trigger", ""),
        *(("catalog", name) for name in ("Dwarf nova", "Flare")),
        *(("asteroid", name) for name in ("2001 AB", "2014 XY")),
    }
    assert float(rows[0]["mag_rate"]) == pytest.approx(1, abs=3 * float(rows[0]["mag_rate_err"]))
    [report] = json.loads((tmp_path / "tns.json").read_text())["at_report"].values()
    simulation = runpy.run_path(str(ROOT / "examples/kilonova/simulate.py"))
    position = [float(report[axis]["value"]) for axis in ("ra", "dec")]
    assert position == pytest.approx(simulation["convert_position"]("b", 70, 128), abs=0.3 / 3600)
    assert report["discovery_datetime"].startswith("2026-12-27 01:12:00")
    assert report["non_detection"]["obsdate"].startswith("2026-12-24 02:24:00")
    point = report["photometry"]["0"]
    assert float(point["flux"]) == pytest.approx(19.05, abs=3 * float(point["flux_error"]))
