"""Calibrated frames: ordinary frames with the cards of the zero-point fit."""

from typing import BinaryIO

from dia_tools.core.frame import Frame
from dia_tools.io.fits_writer import escape_text
from dia_tools.io.frames import write_frame
from dia_tools.photometry.zero_point import Calibration

# field: keyword, comment
CALIBRATION_CARDS = {
    "slope": ("ZPSLOPE", "catalog over instrumental magnitude"),
    "slope_error": ("ZPSLOPEE", "its standard error"),
    "scatter": ("ZPSCAT", "[mag] of the bright stars, beyond noise"),
    "inlier_count": ("ZPNSTAR", "inliers of the RANSAC fit"),
    "outlier_count": ("ZPNOUT", "its outliers"),
    "brightest": ("ZPBRIGHT", "[mag] bright limit of the fit"),
    "faintest": ("ZPFAINT", "[mag] faint limit of the fit"),
    "color_term": ("ZPCOLOR", "change of the zero point with color"),
    "color": ("ZPCOLOR0", "[mag] color for which the zero point holds"),
}
BAND_KEYWORD = "ZPBAND"


def write_calibrated(
    stream: BinaryIO, frame: Frame, calibration: Calibration, band: str, history: str
) -> None:
    cards = {
        key: (getattr(calibration, name), text) for name, (key, text) in CALIBRATION_CARDS.items()
    }
    cards[BAND_KEYWORD] = (escape_text(band), "the catalog's column of magnitudes")
    write_frame(stream, frame, history, cards)
