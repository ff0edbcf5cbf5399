"""User overrides for the subtraction methods."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """Subtraction options. None selects a value from the seeing or by cross-validation."""

    convolve: str | None = None  # ref or new; kernel methods only
    order: int | None = None  # polynomial order of the spatial variation
    kernel_radius: int | None = None  # pixels
    stamp_radius: int | None = None  # pixels
    sharp_kernel: bool = False  # at similar seeing, accept more noise for an unbiased kernel sum

    def get_order_range(self, max_order: int) -> tuple[int, int]:
        """Return the minimum and maximum spatial order to try."""
        return (0, max_order) if self.order is None else (self.order, self.order)
