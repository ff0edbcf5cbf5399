import numpy as np
import pytest

from dia_tools.core.mesh import Mesh


def test_mesh_linear_values_are_exact_at_corners():
    x, y = Mesh(np.empty((3, 7)), (100, 333)).get_cell_centers()
    mesh = Mesh(5 + 0.1 * x - 0.2 * y, (100, 333))
    rows, columns = np.mgrid[:100, :333]
    np.testing.assert_allclose(mesh.over(), 5 + 0.1 * columns - 0.2 * rows, atol=1e-4)
    np.testing.assert_allclose(mesh.over(np.s_[40:43, 300:]), mesh.over()[40:43, 300:], atol=1e-5)
    assert mesh.at(np.array([332.0]), np.array([99.0])) == pytest.approx(5 + 33.2 - 19.8, abs=1e-4)


def test_mesh_positive_values_give_positive_surface():
    assert Mesh(np.array([[1.0, 50, 1, 1], [1, 50, 50, 1]]), (40, 80)).over().min() > 0
