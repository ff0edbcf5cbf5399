"""Registration of an image to another image or to a catalog."""

from dia_tools.align.register import align, register

__all__ = ["align", "register"]
