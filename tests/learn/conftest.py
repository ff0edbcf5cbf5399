import numpy as np
import pytest

from dia_tools.core.table import Table


@pytest.fixture(scope="session")
def dataset():
    """Return (table, labels, feature names) for six frames.

    Only `strong`, its near-copy `duplicate` and `weak` depend on the label.
    """
    rng = np.random.default_rng(5)
    count = 600
    labels = rng.random(count) < 0.35
    strong = rng.normal(3.0 * labels)
    columns = {
        "image_id": np.array([f"frame{row % 6}" for row in range(count)], object),
        "x": 20.0 * np.arange(count),
        "y": np.full(count, 50.0),
        "strong": strong * 1e-12,
        "duplicate": strong + rng.normal(0, 0.05, count),
        "weak": np.where(rng.random(count) < 0.05, np.nan, rng.normal(1.5 * labels)),
        "noise": rng.normal(size=count),
        "uniform": rng.random(count),
        "constant": np.full(count, 0.1),
        "empty": np.full(count, np.nan),
    }
    return Table(columns), labels, list(columns)[3:]
