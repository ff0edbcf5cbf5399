"""Bits of the 8-bit mask planes, as plain integers so that numpy preserves uint8."""

NO_DATA = 1  # outside the frame, not finite, or in a masked area too wide to interpolate
BAD = 2  # flagged by the input mask or weight, or a bad column or dead pixel
SATURATED = 4  # the value is a lower limit
BLEED = 8  # charge overflow from a saturated star
COSMIC = 16  # narrower than the PSF: a cosmic ray or hot pixel

INTERPOLATED = BAD | BLEED | COSMIC  # interpolated from neighboring pixels before filtering

NAMES = {
    NO_DATA: "NO_DATA",
    BAD: "BAD",
    SATURATED: "SATURATED",
    BLEED: "BLEED",
    COSMIC: "COSMIC",
}
