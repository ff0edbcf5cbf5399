"""The parameters of a HOTPANTS command line. None selects a value from the data."""

from dataclasses import dataclass

from dia_tools.core.arrays import Array, Box
from dia_tools.core.frame import Frame
from dia_tools.subtract.bases import Gaussians

DEFAULT_CELLS = 10, 10


@dataclass(frozen=True)
class Exposure:
    """A frame and its per-frame options. Levels are pixel values, including the pedestal."""

    frame: Frame
    upper: float | None = None  # pixels at or above it are saturated
    kernel_upper: float | None = None  # pixels at or above it are excluded from the kernel fit
    lower: float | None = None  # pixels at or below it are bad
    gain: float | None = None  # electrons per unit
    read_noise: float | None = None  # electrons
    pedestal: float | None = None
    noise: Array | None = None  # σ of each pixel; replaces gain and read noise
    mask: Array | None = None  # uint16, bits of `hotpants.mask_bits`


@dataclass(frozen=True)
class Request:
    """The options that apply to both frames."""

    convolve: str | None = None  # ref (the template) or new (the image)
    same_direction: bool = False  # use the first region's convolution direction in all regions
    normalise: str = "t"  # to the units of the (t)emplate, (i)mage or (u)nconvolved frame
    kernel_radius: int | None = None
    stamp_radius: int | None = None
    kernel_order: int | None = None
    background_order: int | None = None  # None: a smooth mesh instead of a polynomial
    gaussians: Gaussians | None = None
    area: Box | None = None  # the part of the frames to subtract
    grid: tuple[int, int] = (1, 1)  # number of regions in x and y; each has a separate kernel
    regions: tuple[Box, ...] = ()  # overrides `grid`
    cells: tuple[int, int] | None = None  # number of star-selection cells per region in x and y
    stars_per_cell: int = 1
    listed_stars: Array | None = None  # (n, 2) x, y
    find_stars: bool = True  # add detected stars in the cells that have no listed star
    min_good_fraction: float = 0.99  # of Σ|kernel| that must fall on good pixels
    fill: float = 1e-30
    noise_fill: float = 0.0
    fill_bad: bool = True  # False: fill only the border
    convolve_variance: bool = False  # with the kernel instead of its square
    rescale_ok_noise: bool = False  # raise the noise of OK pixels to their measured scatter
    products: frozenset[str] = frozenset({"noise", "convolved", "scaled"})  # optional planes
