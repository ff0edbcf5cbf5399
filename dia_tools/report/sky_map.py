"""The report's chart of a sky map's credible regions."""

from typing import Any

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.report.json_values import convert_to_json_list
from dia_tools.report.stamps import encode_data_url

_LEVELS, _OPACITIES = (0.5, 0.9), (170, 70, 0)  # inside each credible region, and outside
_COLOR = 216, 126, 47  # blue, green, red


def build_sky_map(ra: Array, dec: Array, levels: Array, object_ra: Array) -> dict[str, Any]:
    """Return the page's chart of the credible `levels`, indexed by increasing `dec` and `ra`.

    `object_ra` holds the right ascension of each row of the page, within the range of `ra`.
    """
    image = np.empty((*levels.shape, 4), np.uint8)
    image[..., :3], image[..., 3] = _COLOR, np.take(_OPACITIES, np.digitize(levels, _LEVELS))
    return {
        "image": encode_data_url(image[:, ::-1]),  # east is to the left
        "ra": convert_to_json_list(ra[[0, -1]]),
        "dec": convert_to_json_list(dec[[0, -1]]),
        "objectRa": convert_to_json_list(object_ra, 8),
    }
