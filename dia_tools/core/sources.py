"""The compact sources of an image."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from dia_tools.core.arrays import Array


@dataclass(frozen=True)
class Sources:
    """Gaussian-weighted moments of each source, corrected for the width of the weight."""

    x: Array
    y: Array
    flux: Array  # of a Gaussian with these moments
    snr: Array  # 0 where the measurement did not converge
    fwhm: Array  # pixels
    minor_fwhm: Array  # pixels, along the minor axis
    ellipticity: Array  # complex: (xx - yy + 2i xy) / (xx + yy) of the weighted moments
    shape_error: Array  # of ln fwhm and of each ellipticity component, from noise and neighbors
    star_probability: Array  # posterior of the star model; NaN before it is fitted
    artifact_probability: Array  # posterior for a cosmic ray or hot pixel; likewise

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, indices: Array | slice) -> Sources:
        return Sources(*(getattr(self, field.name)[indices] for field in fields(self)))

    @property
    def points(self) -> Array:
        """(n, 2) x and y."""
        return np.column_stack([self.x, self.y])

    @staticmethod
    def concatenate(parts: Sequence[Sources]) -> Sources:
        return Sources(
            *(np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(Sources))
        )
