"""Co-addition of frames of one field."""

from dia_tools.stack.combine import Stack, combine_frames
from dia_tools.stack.frames import AlignedFrame
from dia_tools.stack.registration import register_frames

__all__ = ["AlignedFrame", "Stack", "register_frames", "combine_frames"]
