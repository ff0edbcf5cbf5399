"""Time and memory of dia-rank on 100,000 objects and two million galaxies.

Usage: python -m benchmarks.ranking [SKYMAP]
"""

import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import time_command
from dia_tools.core.table import Table
from dia_tools.io.simulations import save_table

OBJECT_COUNT, GALAXY_COUNT = 100_000, 2_000_000
FIELD_SIZE = 45  # degrees; gives 1,000 galaxies per square degree, twice the density of GLADE+
READ_SCRIPT = (
    "from dia_tools.io.tables import get_numbers, read_table\n"
    "for table in map(read_table, ('objects.csv', 'galaxies.csv')):\n"
    "    for name in table.columns: get_numbers(table, name)"
)


def write_tables(directory):
    """Write galaxies.csv, and objects.csv with one candidate per object, half of them on hosts."""
    rng = np.random.default_rng(0)
    ra, dec = rng.uniform(0, FIELD_SIZE, (2, GALAXY_COUNT)) - [[0], [FIELD_SIZE]]
    distance = (1000 * rng.random(GALAXY_COUNT) ** (1 / 3)).round(2)
    galaxies = {"PGC": np.arange(GALAXY_COUNT) + 1, "ra": ra, "dec": dec}
    galaxies["Bmag"] = (21 - rng.exponential(1.1, GALAXY_COUNT)).round(2)
    galaxies |= {"zcmb": (distance / 4900).round(5), "dL": distance, "e_dL": distance // 10}
    save_table(directory / "galaxies.csv", Table(galaxies))
    offsets = rng.normal(0, np.resize([0.001, 0.1], OBJECT_COUNT), (2, OBJECT_COUNT))
    objects = {"id": np.arange(OBJECT_COUNT) + 1, "sign": np.ones(OBJECT_COUNT)}
    objects |= {
        "ra": (ra[:OBJECT_COUNT] + offsets[0]) % 360,
        "dec": dec[:OBJECT_COUNT] + offsets[1],
    }
    ranges = {"mjd": (61000, 61001), "snr": (5, 50), "mag": (17, 21), "p_real": (0, 1)}
    objects |= {name: rng.uniform(*limits, OBJECT_COUNT) for name, limits in ranges.items()}
    save_table(directory / "objects.csv", Table(objects))


def main():
    skymap = f"--skymap {shlex.quote(str(Path(sys.argv[1]).resolve()))}" if sys.argv[1:] else ""
    commands = {
        "Reading both tables": shlex.join([sys.executable, "-c", READ_SCRIPT]),
        "dia-rank": f"dia-rank objects.csv --hosts galaxies.csv {skymap} -o out.csv",
    }
    with tempfile.TemporaryDirectory() as directory:
        write_tables(Path(directory))
        print("| Command | Time (s) | Peak memory (MB) |\n|---|---|---|")
        for title, command in commands.items():
            timing = time_command(command, Path(directory))
            print(f"| {title} | {timing.seconds:.1f} | {timing.megabytes:.0f} |")


if __name__ == "__main__":
    main()
