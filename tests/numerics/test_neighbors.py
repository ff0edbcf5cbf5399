import numpy as np
from scipy.spatial.distance import cdist

from dia_tools.numerics.neighbors import find_close_pairs


def test_find_close_pairs_matches_brute_force(rng):
    first, second = rng.uniform(-50, 50, (2, 300, 2))
    i, j, _ = find_close_pairs(first, second, 4)
    assert sorted(zip(i, j, strict=True)) == sorted(
        map(tuple, np.argwhere(cdist(first, second) <= 4))
    )
