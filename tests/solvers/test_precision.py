"""The eigensolver resolves small gaps beside large coefficients."""

import numpy as np
import pytest


async def test_levels_unresolved_in_single_precision_are_solved_in_double(tools, monkeypatch):
    monkeypatch.setattr("ketlab.solvers.eigensolver._MAX_DOUBLE_WIRES", 0)
    fields = np.linspace(1, 2, 9)
    text = "300000 X0 + " + " + ".join(f"{field} Y{wire}" for wire, field in enumerate(fields, 1))
    reply = await tools("solve_hamiltonian", hamiltonian=text, levels=3)
    expected = -300000 - fields.sum() + np.array([0, *2 * fields[:2]])
    assert reply["energies"] == pytest.approx(expected, abs=1e-6) and "warnings" not in reply


async def test_large_penalty_term_does_not_create_false_degeneracy(tools):
    reply = await tools("solve_hamiltonian", hamiltonian="1e13 Z0 + Z1")
    assert (reply["gap"], reply["ground_degeneracy"]) == (2, 1)
