import numpy as np
import pytest

from dia_tools.core.kernel import evaluate_monomials
from dia_tools.numerics.field_fit import Equations, FieldModel, compute_gram_matrices


@pytest.mark.parametrize("order", [0, 2])
def test_equations_choose_recovers_spatial_order(rng, order):
    x, y = rng.uniform(0, 100, (2, 60))
    terms = evaluate_monomials(x, y, (100, 100), order)
    expected = rng.normal(size=(terms.shape[1], 3))
    columns = rng.normal(size=(60, 3, 50))
    target = np.einsum("nb,nbp->np", terms @ expected, columns) + rng.normal(size=(60, 50))
    grams = compute_gram_matrices(
        np.concatenate([columns, target[:, None]], axis=1), np.ones((60, 50))
    )
    equations = Equations(grams, np.ones(60), np.full(60, 50), x, y, (100, 100), np.zeros(3))
    model = equations.choose([FieldModel(2), FieldModel(3)], [3], (0, 3))
    assert (model.size, model.order) == (3, order)
    errors = np.sqrt(np.diag(np.linalg.inv(terms.T @ terms)) / 50)
    assert np.all(np.abs(equations.solve(model) - expected) < 5 * errors[:, None])
