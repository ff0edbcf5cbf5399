"""Transfer of a calibrated reference's zero point to its differences."""

from dataclasses import replace

import numpy as np

from dia_tools.core.difference import Difference
from dia_tools.core.frame import Metadata, ZeroPointMap
from dia_tools.io.keywords import is_same_band


def inherit_zero_point(difference: Difference, ref: Metadata) -> Difference:
    """Return `difference` with zp = zp_ref + 2.5 log10(flux ratio) at each position.

    It is unchanged if it has a zero point, or if `ref` has none or is of another band.
    """
    meta = difference.meta
    if meta.zero_point is not None or ref.zero_point is None or not is_same_band(ref, meta):
        return difference
    error, variation = ref.zero_point_error, None
    if difference.ratio.values.size > 1:
        offset = 2.5 * np.log10(difference.ratio.values)
        variation = ZeroPointMap(offset, np.full(offset.shape, error or 0.0))
    zero_point = ref.zero_point + 2.5 * float(np.log10(difference.quality.flux_ratio))
    meta = replace(meta, zero_point=zero_point, zero_point_error=error, zero_point_map=variation)
    return replace(difference, meta=meta)
