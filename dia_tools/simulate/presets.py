"""The instruments and the parameter grid of Table 1 in Sánchez et al. (2019)."""

import math
from dataclasses import replace
from typing import Any

from dia_tools.core.errors import UsageError
from dia_tools.simulate.config import Config

# The table specifies no obstruction, plate scale or exposure time per instrument.
OBSTRUCTIONS = {0.4: 0.45, 0.6: 0.35, 1.54: 0.25}

PRESETS = {
    name: Config(
        aperture=aperture,
        obstruction=OBSTRUCTIONS[aperture],
        ref_seeing=ref_seeing,
        new_seeing=new_seeing,
        plate_scale=plate_scale,
        exposure=exposure,
    )
    for name, aperture, ref_seeing, new_seeing, plate_scale, exposure in (
        ("eaba", 1.54, 1.3, 2.5, 0.7, 60.0),
        ("toros", 0.6, 0.8, 1.0, 0.3, 120.0),
        ("toritos", 0.4, 0.8, 1.0, 0.7, 300.0),
    )
}

# Mixed-radix digits of a grid index, least significant first: index % 27 is the paper's experiment.
GRID: dict[str, tuple[float, ...]] = {
    "aperture": (0.4, 0.6, 1.54),
    "exposure": (60.0, 120.0, 300.0),
    "new_seeing": (1.3, 1.9, 2.5),
    "ref_seeing": (0.8, 1.0, 1.3),
    "plate_scale": (0.3, 0.7, 1.4),
    "star_density": (4e3, 8e3, 32e3, 64e3, 128e3, 256e3),
    "star_slope": (0.1, 0.5, 0.9),
    "ref_sky": (20.0, 21.0, 22.0),
    "new_sky": (18.0, 19.0, 20.0),
}
GRID_SIZE = math.prod(map(len, GRID.values()))


def make_grid_config(index: int) -> Config:
    """Return grid point `index`, with `index` as seed, aligned frames and stars to magnitude 19."""
    if not 0 <= index < GRID_SIZE:
        raise UsageError(f"grid index is {index}; expected 0 to {GRID_SIZE - 1}")
    parameters: dict[str, Any] = {}
    quotient = index
    for name, values in GRID.items():
        quotient, digit = divmod(quotient, len(values))
        parameters[name] = values[digit]
    parameters["obstruction"] = OBSTRUCTIONS[parameters["aperture"]]
    return replace(Config().remove_misalignment(), seed=index, faintest_star=19.0, **parameters)
