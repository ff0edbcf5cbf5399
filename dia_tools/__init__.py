"""Find what changed between two images of the sky."""

__version__ = "0.1.0"
