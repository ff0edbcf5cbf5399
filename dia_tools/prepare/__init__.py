"""Measurement of one frame: sky, noise, gain, saturation, defects, sources, seeing and PSF."""

from dia_tools.prepare.frame import prepare
from dia_tools.prepare.psf import psf_of

__all__ = ["prepare", "psf_of"]
