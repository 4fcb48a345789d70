import numpy as np
import pytest
from scipy.sparse.linalg import eigsh

from ketlab.cli.demo import HYDROGEN
from ketlab.errors import DeadlineExceededError
from ketlab.solvers import lanczos
from tests.support.circuits import draw_random_terms
from tests.support.client import INVALID_INPUT, LIMIT_EXCEEDED
from tests.support.hamiltonians import build_hamiltonian_matrix, format_spin_chain, parse_terms


def assert_ground_state(reply, probabilities, tolerance=1e-5):
    actual = [row["probability"] for row in reply["bitstrings"]]
    np.testing.assert_allclose(actual, np.sort(probabilities)[::-1][: len(actual)], atol=tolerance)
    indices = [int(row["bitstring"], 2) for row in reply["bitstrings"]]
    np.testing.assert_allclose(actual, probabilities[indices], atol=tolerance)


async def test_hydrogen_spectrum_matches_dense_diagonalization(tools):
    reply = await tools("solve_hamiltonian", hamiltonian=HYDROGEN)
    exact_energies = np.linalg.eigvalsh(build_hamiltonian_matrix(parse_terms(HYDROGEN, 4)))
    assert reply["energies"] == [pytest.approx(-1.137276, abs=1e-6)]
    assert reply["gap"] == pytest.approx(exact_energies[1] - exact_energies[0], abs=1e-12)
    assert [row["bitstring"] for row in reply["bitstrings"]] == ["1100", "0011"]


@pytest.mark.parametrize(
    "wire_count, method, precision",
    [(1, "dense", None), (7, "dense", None), (11, "lanczos", None), (12, "lanczos", "complex64")],
)
async def test_random_complex_hamiltonians_match_reference(
    tools, rng, wire_count, method, precision
):
    terms = draw_random_terms(rng, wire_count, 60)
    levels = min(wire_count, 3)
    reply = await tools("solve_hamiltonian", hamiltonian=terms, levels=levels, precision=precision)
    exact_energies, states = (
        eigsh(build_hamiltonian_matrix(terms, True), 3, which="SA")
        if wire_count > 7
        else np.linalg.eigh(build_hamiltonian_matrix(terms))
    )
    np.testing.assert_allclose(reply["energies"], np.sort(exact_energies)[:levels], atol=1e-7)
    assert (reply["method"], reply["ground_degeneracy"]) == (method, 1)
    assert_ground_state(reply, abs(states[:, exact_energies.argmin()]) ** 2)


@pytest.fixture(scope="module")
def odd_ring():
    """A spin ring with a fourfold ground level. The tenth wire makes the solver use Lanczos."""
    text = f"{format_spin_chain(9, ring=True)} + 3 X9 + 1 Z9"
    return text, *np.linalg.eigh(build_hamiltonian_matrix(parse_terms(text, 10)).real)


@pytest.mark.parametrize(
    "levels, precision", [(1, None), (9, "complex64"), (9, "complex128"), (30, None)]
)
async def test_degenerate_levels_are_all_counted(tools, odd_ring, levels, precision):
    text, exact_energies, states = odd_ring
    reply = await tools("solve_hamiltonian", hamiltonian=text, levels=levels, precision=precision)
    np.testing.assert_allclose(reply["energies"], exact_energies[:levels], atol=1e-8)
    assert (reply["gap"], reply["ground_degeneracy"]) == (0, 4)
    assert reply["next_energy"] == pytest.approx(exact_energies[4], abs=1e-8)
    assert_ground_state(reply, (states[:, :4] ** 2).mean(axis=1))


async def test_unresolved_degeneracy_is_reported_as_unknown(tools):
    reply = await tools("solve_hamiltonian", hamiltonian="X" * 10)
    assert (reply["gap"], reply["ground_degeneracy"], reply["next_energy"]) == (0, None, None)
    assert "Raise `levels`" in reply["warnings"][0]


async def test_large_ising_chain_under_memory_limit_matches_free_fermions(server):
    wire_count = 19
    field = 1.3
    text = format_spin_chain(wire_count, "Z") + "".join(
        f" + {field} X{wire}" for wire in range(wire_count)
    )
    async with server(KETLAB_MAX_MEMORY_BYTES=160 << 20) as tools:
        reply = await tools("solve_hamiltonian", hamiltonian=text)
    modes = np.linalg.svd(field * np.eye(wire_count) + np.eye(wire_count, k=1), compute_uv=False)
    assert reply["energies"] == [pytest.approx(-modes.sum(), abs=1e-7)]
    assert reply["gap"] == pytest.approx(2 * modes.min(), abs=1e-7)
    assert reply["error_bound"] < 1e-4


@pytest.mark.parametrize(
    "wire_count, flip_symmetric", [(3, False), (12, True), (19, True), (19, False)]
)
async def test_diagonal_hamiltonian_uses_scan_method(tools, rng, wire_count, flip_symmetric):
    index = np.arange(1 << wire_count)
    text, exact_energies = "0.3", 0.3
    term_wires = [[k, (k + 1) % wire_count] for k in range(wire_count)]
    term_wires += [
        rng.permutation(wire_count)[: 2 if flip_symmetric else 3].tolist()
        for _ in range(wire_count)
    ]
    for wires in term_wires:
        weight = rng.choice([-0.1, 0.1, 0.3])
        text += f" + {weight} " + " ".join(f"Z{wire}" for wire in wires)
        mask = sum(1 << (wire_count - 1 - wire) for wire in wires)
        exact_energies = exact_energies + weight * (-1.0) ** np.bitwise_count(index & mask)
    reply = await tools("solve_hamiltonian", hamiltonian=text, levels=7)
    ground_mask = exact_energies < exact_energies.min() + 1e-9
    np.testing.assert_allclose(reply["energies"], np.sort(exact_energies)[:7], atol=1e-12)
    assert (reply["method"], reply["ground_degeneracy"]) == ("scan", ground_mask.sum())
    assert reply["next_energy"] == pytest.approx(exact_energies[~ground_mask].min())
    assert_ground_state(reply, ground_mask / ground_mask.sum())


@pytest.mark.parametrize(
    "text, n_qubits, energies, gap, degeneracy, first_bitstring",
    [
        ("Z0 - 0.25 Z1", None, [-1.25], 0.5, 1, "10"),
        ("Z1 - Z2", 4, [-2, -2, -2, -2, 0], 0, 4, "0100"),
        ("2.5", None, [2.5, 2.5], 0, 2, "0"),
        ("X0 - X0 + Z1", None, [-1, -1, 1], 0, 2, "01"),
        ("Z99", None, [-1, -1], 0, None, "0" * 99 + "1"),
        ("SparsePauliOp(['IZ', 'ZI'], coeffs=[1, -2])", None, [-3, -1], 2, 1, "10"),
    ],
)
async def test_small_hamiltonians_have_expected_spectra(
    tools, text, n_qubits, energies, gap, degeneracy, first_bitstring
):
    reply = await tools(
        "solve_hamiltonian", hamiltonian=text, n_qubits=n_qubits, levels=len(energies)
    )
    assert reply["energies"] == energies
    assert (reply["gap"], reply["ground_degeneracy"]) == (gap, degeneracy)
    assert reply["bitstrings"][0]["bitstring"] == first_bitstring


@pytest.mark.parametrize(
    "code, arguments, expected_text",
    [
        (INVALID_INPUT, {"hamiltonian": "Z0 + 1j X1"}, "'X1' is not Hermitian"),
        (INVALID_INPUT, {"hamiltonian": "Z3", "n_qubits": 2}, "wire 3"),
        (INVALID_INPUT, {"hamiltonian": "Z0", "levels": 3}, "must be at most 2 for"),
        (INVALID_INPUT, {"hamiltonian": "Z0", "levels": 0}, "levels"),
        (INVALID_INPUT, {"hamiltonian": "Z0", "n_qubits": 0}, "n_qubits"),
        (LIMIT_EXCEEDED, {"hamiltonian": "Z999999999"}, "MAX_QUBITS"),
        (LIMIT_EXCEEDED, {"hamiltonian": format_spin_chain(35)}, "memory"),
        (LIMIT_EXCEEDED, {"hamiltonian": format_spin_chain(90, "Z")}, "90 wires"),
        (LIMIT_EXCEEDED, {"hamiltonian": format_spin_chain(14), "levels": 500}, "levels"),
    ],
)
async def test_invalid_or_oversized_problem_is_reported(tools, code, arguments, expected_text):
    assert expected_text in await tools.call_expecting_error(code, "solve_hamiltonian", **arguments)


@pytest.mark.parametrize("weak_field", [1e-5, 1e-3, 0.03])
@pytest.mark.parametrize("precision", ["complex64", "complex128"])
async def test_narrow_band_of_levels_is_within_error_bound(tools, weak_field, precision):
    text = "X0 + " + " + ".join(f"{weak_field} Z{wire}" for wire in range(1, 12))
    reply = await tools("solve_hamiltonian", hamiltonian=text, levels=3, precision=precision)
    expected = -1 - weak_field * np.array([11, 9, 9])
    np.testing.assert_allclose(reply["energies"], expected, atol=reply["error_bound"])
    assert ("complex128" in str(reply.get("warnings"))) == (
        weak_field < 1e-4 and precision == "complex64"
    )


async def test_ground_energy_is_returned_when_gap_search_times_out(tools, monkeypatch):
    find_level = lanczos._find_level

    def find_first_level_only(vectors, level, *arguments):
        if level:
            raise DeadlineExceededError("The deadline passed.")
        return find_level(vectors, level, *arguments)

    monkeypatch.setattr(lanczos, "_find_level", find_first_level_only)
    text = " + ".join(f"X{wire}" for wire in range(10))
    reply = await tools("solve_hamiltonian", hamiltonian=text)
    assert (reply["energies"], reply["gap"]) == ([pytest.approx(-10)], None)
    assert "gap is unknown" in reply["warnings"][0]
    reply = await tools("solve_hamiltonian", hamiltonian=text, levels=2)
    assert (reply["energies"], reply["partial"]) == ([pytest.approx(-10)], True)


@pytest.mark.parametrize("scale", [1e-170, 1e-300])
async def test_coefficients_whose_squares_underflow_are_solved(tools, scale):
    text = " + ".join(f"{3 * k * scale} X{k - 1} + {4 * k * scale} Z{k - 1}" for k in range(1, 11))
    reply = await tools("solve_hamiltonian", hamiltonian=text)
    assert reply["method"] == "lanczos"
    assert [reply["energies"][0] / scale, reply["gap"] / scale] == pytest.approx([-5 * 55, 10])


@pytest.mark.parametrize(
    ("weak_field", "precision", "degeneracy"), [(1e-10, "complex128", 2), (2e-6, "complex64", None)]
)
async def test_splitting_near_residual_does_not_hide_ground_state(
    tools, weak_field, precision, degeneracy
):
    fields = " + ".join(f"{1 + wire / 10} X{wire}" for wire in range(7))
    text = f"{fields} + Y7 Z8 + {weak_field} Y9"  # Y7 Z8 makes every level twofold degenerate
    reply = await tools("solve_hamiltonian", hamiltonian=text, precision=precision)
    assert reply["ground_degeneracy"] == degeneracy
    if degeneracy:
        assert reply["gap"] == 0
        assert reply["next_energy"] - reply["energies"][0] == pytest.approx(
            2 * weak_field, rel=1e-3
        )
    else:
        assert reply["next_energy"] is None and "may be more" in reply["warnings"][-1]
