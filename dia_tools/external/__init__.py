"""Conversion of other programs' difference images and of alert packets to a `Difference`."""

from dia_tools.external.convert import ExternalDifference, import_difference

__all__ = ["ExternalDifference", "import_difference"]
