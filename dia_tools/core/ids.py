"""Image identifiers that are independent of directory and storage format."""

import hashlib

import numpy as np

from dia_tools.core.arrays import Array


def compute_image_id(stem: str, pixels: Array) -> str:
    """Return `stem` followed by eight hex digits of the SHA-1 of `pixels` as float32."""
    values = np.ascontiguousarray(pixels, "<f4")
    return f"{stem}-{hashlib.sha1(values.data, usedforsecurity=False).hexdigest()[:8]}"
