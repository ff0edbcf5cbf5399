"""Simulated frames with truth tables, and injection of synthetic sources into real frames.

The renderer is imported on first use, so that `Config` requires neither numpy nor GalSim.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dia_tools.simulate.config import Config
from dia_tools.simulate.presets import GRID_SIZE, PRESETS, make_grid_config

if TYPE_CHECKING:
    from dia_tools.simulate.simulation import (
        Simulation,
        simulate_epochs,
        simulate_pair,
        simulate_references,
    )

__all__ = [
    "GRID_SIZE",
    "PRESETS",
    "Config",
    "Simulation",
    "make_grid_config",
    "simulate_epochs",
    "simulate_pair",
    "simulate_references",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module("dia_tools.simulate.simulation"), name)
