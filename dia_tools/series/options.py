"""The options of a series."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from dia_tools.core.table import Table
from dia_tools.io.frames import FrameOptions
from dia_tools.subtract import Settings


@dataclass(frozen=True, kw_only=True)
class SeriesOptions:
    """The options of dia-series. A change of those in the first group repeats every epoch."""

    method: str = "hotpants"
    settings: Settings = field(default_factory=Settings)
    threshold: float = 5.0  # σ
    model: str | None = None  # path; by default the bundled model
    ref: FrameOptions = field(default_factory=FrameOptions)
    new: FrameOptions = field(default_factory=FrameOptions)  # for every frame

    targets: Sequence[Table] = ()  # with id, and x, y or ra, dec
    stars: bool = False
    is_binned: bool = False
    standards: Table | None = None  # the catalog for the reference's zero point
    mag_column: str | None = None
    keep_differences: bool = False

    @staticmethod
    def from_keywords(**keywords: Any) -> SeriesOptions:
        """Return the options of flat `keywords`, such as `order` and `new_mask`."""
        settings = Settings(
            *(keywords.pop(n, None) for n in ("convolve", "order", "kernel_radius"))
        )
        ref, new = (
            FrameOptions(*(keywords.pop(f"{role}_{f.name}", None) for f in fields(FrameOptions)))
            for role in ("ref", "new")
        )
        return SeriesOptions(settings=settings, ref=ref, new=new, **keywords)
