"""Detection, photometry and shape measurement of candidates in a difference image."""

from dia_tools.detect.candidates import ROUTES, detect

__all__ = ["ROUTES", "detect"]
