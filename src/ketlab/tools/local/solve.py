"""The tool that finds the lowest energies of a Hamiltonian."""

from typing import Annotated, NotRequired, TypedDict

from pydantic import Field

from ketlab.engine.options import PRECISIONS
from ketlab.errors import InvalidInputError, LimitExceededError, format_count, format_value
from ketlab.formats.hamiltonian.reader import read_operator
from ketlab.solvers.eigensolver import solve_spectrum
from ketlab.tools.framework.argument_types import HamiltonianArgument, Integer, PrecisionArgument
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.loading import OperatorDescription
from ketlab.tools.framework.tool import define_local_tool
from ketlab.validation import require_choice, require_integer

_MAX_LEVELS = 4096
_MAX_JSON_INTEGER = 1 << 53  # hosts read a JSON number as a double


class BitstringProbability(TypedDict):
    """A basis state and its probability in the ground state."""

    bitstring: str
    probability: float


class SolveResponse(OperatorDescription):
    """The response of solve_hamiltonian_tool."""

    energies: list[float]
    gap: float | None
    ground_degeneracy: int | None
    next_energy: float | None
    bitstrings: list[BitstringProbability]
    n_qubits: int
    method: str
    error_bound: NotRequired[float]
    partial: NotRequired[bool]
    ground_energy_upper_bound: NotRequired[float]


@define_local_tool("Solve a Hamiltonian exactly")
def solve_hamiltonian_tool(
    call: ToolCall,
    hamiltonian: HamiltonianArgument,
    n_qubits: Annotated[
        Integer | None, Field(description="Width; inferred from the terms by default.")
    ] = None,
    levels: Annotated[Integer, Field(description="Number of energies, up to 4,096.")] = 1,
    precision: PrecisionArgument = None,
) -> SolveResponse:
    """Return the exact lowest `levels` energies, with multiplicity, and the ground state's main
    bitstrings: the reference for a trained or measured energy. gap is E1 - E0, so 0 for a
    degenerate ground state. Up to about 24 qubits, or 32 if there is only Z."""
    if n_qubits is not None:
        require_integer(n_qubits, "n_qubits", 1)
    if precision is not None:
        require_choice(precision, "precision", PRECISIONS)
    operator = read_operator(hamiltonian, "hamiltonian", n_qubits, call.context)
    call.context.check_limit("max_qubits", operator.n_wires, "Wires in the Hamiltonian")
    dimension = 1 << operator.n_wires
    if require_integer(levels, "levels", 1) > dimension:
        raise InvalidInputError(
            f"levels must be at most {format_value(dimension)} for a Hamiltonian on "
            f"{format_count(operator.n_wires, 'wire')}, got {format_value(levels)}."
        )
    if levels > _MAX_LEVELS:
        raise LimitExceededError(
            f"levels={format_value(levels)} exceeds the limit of {_MAX_LEVELS}."
        )
    spectrum = solve_spectrum(operator.terms, operator.n_wires, levels, precision, call.context)
    is_partial = len(spectrum.energies) < levels
    if not spectrum.energies:
        call.context.add_warning(
            "Partial result: no level converged by the deadline. The ground energy is at most "
            "ground_energy_upper_bound. Use fewer wires, or raise KETLAB_MAX_SECONDS."
        )
    elif is_partial:
        call.context.add_warning(
            f"Partial result: the lowest {len(spectrum.energies)} of levels={levels} converged by "
            "the deadline. Raise KETLAB_MAX_SECONDS for the others."
        )
    elif spectrum.gap is None:
        call.context.add_warning(
            "The second level did not converge by the deadline, so the gap is unknown."
        )
    elif spectrum.degeneracy is None:
        call.context.add_warning(
            "No computed level is clearly above the ground energy, so there may be more ground "
            "states. Raise `levels` for ground_degeneracy, next_energy and bitstrings that cover "
            "them all."
        )
    is_degeneracy_representable = (spectrum.degeneracy or 0) < _MAX_JSON_INTEGER
    response: SolveResponse = {
        "energies": spectrum.energies,
        "gap": spectrum.gap,
        "ground_degeneracy": spectrum.degeneracy if is_degeneracy_representable else None,
        "next_energy": spectrum.next_energy,
        "bitstrings": [
            {"bitstring": bitstring, "probability": probability}
            for bitstring, probability in spectrum.bitstrings.items()
        ],
        "n_qubits": operator.n_wires,
        "method": spectrum.method,
        "terms": operator.preview,
    }
    if operator.label_order:
        response["label_order"] = operator.label_order
    if is_partial or spectrum.gap is None:
        response["partial"] = True
    if spectrum.upper_bound is not None:
        response["ground_energy_upper_bound"] = spectrum.upper_bound
    if spectrum.error_bound:
        response["error_bound"] = float(f"{spectrum.error_bound:.2g}")
    return response
