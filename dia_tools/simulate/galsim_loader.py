"""Deferred import of GalSim, which only the `simulate` extra installs."""

from typing import Any

from dia_tools.core.errors import DiaError


def load_galsim() -> Any:
    """Return the `galsim` module, or raise DiaError if it is not installed."""
    try:
        import galsim
    except ImportError as error:
        raise DiaError("simulation requires GalSim: pip install 'dia-tools[simulate]'") from error
    return galsim
