"""The table of output kinds, and the request for one output.

A row names what a simulator reads from the state (`Readout`), how the response holds the value
(`ValueFormat`) and how it is plotted (`Figure`). Other modules branch on those fields and never on
a kind's name, so a kind that combines existing members is one new row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, TypeAlias

from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Pauli, Term
from ketlab.settings import Settings

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Array: TypeAlias = "NDArray[Any]"


class Readout(Enum):
    """A quantity that simulators compute from a state. Several kinds may share one."""

    SAMPLES = auto()
    PROBABILITIES = auto()
    EXPECTATIONS = auto()  # of `OutputRequest.paulis`
    AMPLITUDES = auto()
    ENTROPY = auto()
    ZERO_PROBABILITY = auto()  # of 0...0, after the inverse of the reference circuit

    @property
    def is_diagonal(self) -> bool:
        """True if the quantity depends only on the Z-basis distribution of its wires."""
        return self in (Readout.SAMPLES, Readout.PROBABILITIES, Readout.ZERO_PROBABILITY)


class ValueFormat(Enum):
    """The representation of a value in its response row."""

    DISTRIBUTION = auto()  # one probability for each outcome
    COUNTS = auto()  # a map from bitstring to count
    BIT_ROWS = auto()  # one list of bits for each shot
    COMPLEX_ARRAY = auto()  # nested lists of [real, imaginary] pairs
    REAL_ARRAY = auto()
    TERMS = auto()  # one row for each term, with the term's wires
    TERMS_ON_REQUEST_WIRES = auto()  # one row for each term, with the wires of the request


class Figure(Enum):
    """The plot of a value."""

    HISTOGRAM = auto()
    TERM_BARS = auto()
    WIRE_BARS = auto()  # one Pauli expectation for each wire
    AMPLITUDES = auto()
    MATRIX = auto()
    BLOCH_SPHERES = auto()
    GAUGE = auto()  # a single number


@dataclass(frozen=True)
class OutputRequest:
    """One requested output. `wires` lists every wire it reads; later fields depend on `kind`."""

    kind: str  # a key of OUTPUT_KINDS
    wires: tuple[int, ...]
    name: str | None = None
    shots: int | None = None
    terms: tuple[Term, ...] = ()
    bitstrings: tuple[str, ...] | None = None
    reference_circuit: Circuit | None = None
    # For counts over classical bits: each bit's label, and the wire measured into it, or None.
    # `wires` then has an entry for each measured bit.
    bits: tuple[tuple[str, int | None], ...] | None = None
    basis: Pauli = ()  # the measurement basis of counts or samples; Z on unlisted wires

    @property
    def definition(self) -> "OutputKind":
        """The row of OUTPUT_KINDS for `kind`."""
        return OUTPUT_KINDS[self.kind]

    @property
    def readout(self) -> Readout:
        """The quantity that a simulator computes for this output."""
        return self.definition.readout

    @property
    def is_sampled(self) -> bool:
        """True if the value consists of shots."""
        return self.definition.is_sampled

    @property
    def paulis(self) -> list[Pauli]:
        """The Pauli strings whose expectations this output requires."""
        if letters := self.definition.pauli_letters:
            return [((wire, letter),) for wire in self.wires for letter in letters]
        return [term.pauli for term in self.terms]


@dataclass(frozen=True)
class OutputKind:
    """One row of the table."""

    name: str  # in responses and in the ir
    readout: Readout
    value_format: ValueFormat
    figure: Figure
    # The keys of an `outputs` entry besides kind and name. None if only an ir can request it.
    argument_keys: tuple[str, ...] | None = ("wires",)
    argument_help: str = "wires?"  # those keys, as the tool's schema describes them
    argument_alias: str | None = None  # the spelling in `outputs`, if it is not `name`
    missing_wires_error: str | None = None  # None if `wires` defaults to every wire
    pauli_letters: str = ""  # for EXPECTATIONS: read on each wire, in place of `terms`
    reads_choi_state: bool = False  # it reads the circuit's operator instead of its final state
    # Maps the exact readout to the value. Not for SAMPLES, PROBABILITIES or ZERO_PROBABILITY.
    transform: Callable[[OutputRequest, _Array], _Array] | None = None
    # A lower bound on the count of numbers in the value. A histogram may shrink to one entry.
    count_values: Callable[[OutputRequest], int] = lambda output: len(output.paulis) or 1
    value_shape: tuple[int, ...] = (-1,)  # of a REAL_ARRAY and of its standard errors
    max_value: float | None = None  # values are clipped to [0, max_value], the range of a GAUGE
    unit: str | None = None

    @property
    def is_sampled(self) -> bool:
        """True if the value consists of shots."""
        return self.readout is Readout.SAMPLES

    @property
    def needs_pure_state(self) -> bool:
        """True if the value is undefined for a mixed state."""
        return self.readout is Readout.AMPLITUDES

    @property
    def is_z_basis(self) -> bool:
        """True if Z-basis measurements of the circuit's own final state determine the value."""
        return self.readout in (Readout.SAMPLES, Readout.PROBABILITIES) or self.pauli_letters == "Z"

    @property
    def is_shot_average(self) -> bool:
        """True if the mean over trajectories estimates the value, which requires linearity."""
        return self.readout is Readout.EXPECTATIONS and self.transform is None


def _count_amplitude_values(output: OutputRequest) -> int:
    return 2 * len(output.bitstrings) if output.bitstrings else (2 << len(output.wires))


def _convert_choi_to_unitary(output: OutputRequest, amplitudes: _Array) -> _Array:
    dimension = 1 << len(output.wires)
    matrix: _Array = amplitudes.reshape(dimension, dimension) * dimension**0.5
    return matrix


OUTPUT_KINDS = {
    kind.name: kind
    for kind in (
        OutputKind(
            "probabilities", Readout.PROBABILITIES, ValueFormat.DISTRIBUTION, Figure.HISTOGRAM
        ),
        OutputKind("counts", Readout.SAMPLES, ValueFormat.COUNTS, Figure.HISTOGRAM),
        OutputKind(
            "sample", Readout.SAMPLES, ValueFormat.BIT_ROWS, Figure.HISTOGRAM,
            argument_alias="samples",
            count_values=lambda output: (output.shots or 0) * len(output.wires),
        ),
        OutputKind(
            "expectation", Readout.EXPECTATIONS, ValueFormat.TERMS, Figure.TERM_BARS,
            argument_keys=("pauli", "terms"),
            argument_help='pauli: "Z0 Z1", or terms: a Hamiltonian',
        ),
        OutputKind(
            "amplitudes", Readout.AMPLITUDES, ValueFormat.COMPLEX_ARRAY, Figure.AMPLITUDES,
            argument_keys=("bitstrings",),
            argument_help="bitstrings?",
            count_values=_count_amplitude_values,
        ),
        OutputKind(
            "entropy", Readout.ENTROPY, ValueFormat.REAL_ARRAY, Figure.GAUGE,
            argument_help="wires",
            missing_wires_error='An entropy requires "wires": the wires on one side of the cut.',
            unit="bits",
        ),
        OutputKind(
            "bloch", Readout.EXPECTATIONS, ValueFormat.REAL_ARRAY, Figure.BLOCH_SPHERES,
            pauli_letters="XYZ",
            value_shape=(-1, 3),
        ),
        OutputKind(
            "unitary", Readout.AMPLITUDES, ValueFormat.COMPLEX_ARRAY, Figure.MATRIX,
            argument_keys=(),
            argument_help="",
            reads_choi_state=True,
            transform=_convert_choi_to_unitary,
            count_values=lambda output: 2 << (2 * len(output.wires)),
        ),
        OutputKind(
            "fidelity", Readout.ZERO_PROBABILITY, ValueFormat.REAL_ARRAY, Figure.GAUGE,
            argument_keys=("circuit", "numbering"),
            argument_help="circuit, numbering?: logical or physical",
            max_value=1,
        ),
        OutputKind(
            "expectation_z", Readout.EXPECTATIONS, ValueFormat.REAL_ARRAY, Figure.WIRE_BARS,
            argument_keys=None,
            pauli_letters="Z",
        ),
        OutputKind(
            "expectation_ps", Readout.EXPECTATIONS, ValueFormat.TERMS_ON_REQUEST_WIRES,
            Figure.TERM_BARS,
            argument_keys=None,
        ),
    )
}  # fmt: skip


def get_requestable_kinds() -> dict[str, OutputKind]:
    """Return the kinds that `outputs` accepts, by their spelling in that argument."""
    return {
        kind.argument_alias or kind.name: kind
        for kind in OUTPUT_KINDS.values()
        if kind.argument_keys is not None
    }


def describe_requestable_kinds() -> str:
    """Return the kinds and their keys for a tool's schema, grouping kinds with the same keys."""
    names_by_help: dict[str, list[str]] = {}
    for name, kind in get_requestable_kinds().items():
        names_by_help.setdefault(kind.argument_help, []).append(name)
    groups = []
    for argument_help, (*first_names, last_name) in names_by_help.items():
        names = f"{', '.join(first_names)} or {last_name}" if first_names else last_name
        groups.append(f"{names} ({argument_help})" if argument_help else names)
    return "; ".join(groups)


def can_list_probabilities(output: OutputRequest, settings: Settings) -> bool:
    """Return True if the outcome count of `output` is within `settings.max_values`."""
    return (1 << len(output.wires)) <= settings.max_values
