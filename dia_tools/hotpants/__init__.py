"""HOTPANTS's options and outputs, implemented on the kernel fit of `dia_tools.subtract`."""

from dia_tools.hotpants.request import Exposure, Request
from dia_tools.hotpants.subtraction import Result, subtract

__all__ = ["Exposure", "Request", "Result", "subtract"]
