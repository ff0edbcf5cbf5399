"""Stacked frames: ordinary frames with one HISTORY card per member."""

from dataclasses import replace
from typing import Any, BinaryIO

from dia_tools.core.ids import compute_image_id
from dia_tools.io.fits_writer import escape_text
from dia_tools.io.frames import write_frame
from dia_tools.photometry.files import BAND_KEYWORD, CALIBRATION_CARDS
from dia_tools.stack import Stack


def write_stack(stream: BinaryIO, stack: Stack, history: str) -> None:
    """Write `stack` with a new image id and one HISTORY card per member."""
    frame = stack.frame
    header = frame.meta.header.copy()
    for member in stack.members:
        header.add_history(
            f"{escape_text(member.image_id)} scale={member.scale:.4g} fwhm={member.fwhm:.2f} "
            f"w={member.weight:.3f} cut={member.rejected_fraction:.2%}"
        )
    # The calibration cards of the first frame do not apply to the stack.
    cards: dict[str, tuple[Any, str]] = {key: (None, "") for key, _ in CALIBRATION_CARDS.values()}
    cards |= {BAND_KEYWORD: (None, ""), "NCOMBINE": (len(stack.members), "frames in the stack")}
    meta = replace(frame.meta, header=header, image_id=compute_image_id("stack", frame.pixels))
    write_frame(stream, replace(frame, meta=meta), history, cards)
