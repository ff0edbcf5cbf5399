"""Writing of simulated frames and tables to paths."""

from pathlib import Path

import numpy as np

from dia_tools.core.frame import Frame
from dia_tools.core.table import Table
from dia_tools.io.frames import write_frame
from dia_tools.io.streams import open_output
from dia_tools.io.tables import write_table


def save_frame(path: str | Path, frame: Frame, history: str = "dia-simulate") -> None:
    """Write `frame` to `path`, as unsigned 16-bit integers if its values are in that range."""
    is_in_range = frame.pixels.min() >= 0 and frame.pixels.max() < 2**16
    with open_output(str(path), binary=True) as stream:
        write_frame(stream, frame, history, dtype=np.uint16 if is_in_range else np.float32)


def save_table(path: str | Path, table: Table) -> None:
    with open_output(str(path)) as stream:
        write_table(stream, table)
