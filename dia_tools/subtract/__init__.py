"""The three subtraction methods. Each is a function from a `Pair` to a `Difference`."""

from dia_tools.subtract.kernel_methods import alard_lupton, bramich
from dia_tools.subtract.settings import Settings
from dia_tools.subtract.zackay import zackay

METHODS = {"zackay": zackay, "bramich": bramich, "hotpants": alard_lupton}

DEFAULT_METHOD = "hotpants"

__all__ = ["DEFAULT_METHOD", "METHODS", "Settings", "alard_lupton", "bramich", "zackay"]
