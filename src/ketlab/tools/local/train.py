"""The tool that trains a circuit's symbols."""

from itertools import compress
from typing import Annotated, Literal, TypedDict

import numpy as np
from pydantic import Field

from ketlab import visualization
from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Term, is_diagonal
from ketlab.engine.options import PRECISIONS
from ketlab.engine.precision import DOUBLE
from ketlab.errors import InvalidInputError, LimitExceededError, format_value
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.deadlines import copy_with_grace
from ketlab.solvers.spectrum import RealVector
from ketlab.tools.framework.argument_types import (
    CircuitFormat,
    CircuitSource,
    HamiltonianArgument,
    Integer,
    MaximizeFlag,
    Number,
    OptionalSymbolValues,
    PrecisionArgument,
)
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.loading import (
    OperatorDescription,
    describe_operator,
    load_energy_problem,
)
from ketlab.tools.framework.response_limit import LazyValue
from ketlab.tools.framework.response_types import (
    Accuracy,
    CircuitIdentity,
    CircuitIdResponse,
    create_unmeasured_accuracy,
    describe_identity,
)
from ketlab.tools.framework.responses import ImageFlag, attach_image
from ketlab.tools.framework.tool import define_local_tool
from ketlab.validation import require_choice, require_integer
from ketlab.variational.objective import choose_precision
from ketlab.variational.ranking import RankedBitstring, rank_bitstrings
from ketlab.variational.spin_order import check_spin_order
from ketlab.variational.training import TrainingOptions, TrainingResult, train_parameters

_DEFAULT_STEPS = {"adam": 50, "lbfgs": 1000}
_DEFAULT_LEARNING_RATE = 0.1
_MAX_RESTARTS = 1000


class TrainingExecution(TypedDict):
    """The `execution` field of a training response."""

    executor: str
    backend: str
    mode: str
    world_size: int
    node_count: int
    accuracy: Accuracy
    precision: str
    exactness: str


class OptionalTrainingFields(TypedDict, total=False):
    """Response fields for a timeout, for restarts and for a diagonal Hamiltonian."""

    partial: bool
    restart_losses: list[float]
    bitstrings: list[RankedBitstring]
    best_bitstring: RankedBitstring
    bitstring_wires: list[int]


class TrainResponse(CircuitIdResponse, OperatorDescription, OptionalTrainingFields):
    """The response of train_parameters_tool."""

    source_circuit_id: str | None
    initial_loss: float
    final_loss: float
    best_loss: float
    losses: LazyValue
    completed_steps: int
    parameters: dict[str, float]
    initial_parameters: dict[str, float]
    best_parameters: dict[str, float]
    gradient_norm: float
    converged: bool
    stop_reason: str
    nudged: bool
    circuit: CircuitIdentity
    execution: TrainingExecution
    note: str


def _validate_options(options: TrainingOptions) -> None:
    require_integer(options.steps, "steps", 1)
    require_integer(options.seed, "seed")
    require_choice(options.precision, "precision", PRECISIONS)
    if require_integer(options.restarts, "restarts") > _MAX_RESTARTS:
        raise LimitExceededError(
            f"restarts={format_value(options.restarts)} exceeds the limit of {_MAX_RESTARTS}."
        )
    if options.learning_rate <= 0:
        raise InvalidInputError(f"learning_rate must be above 0, got {options.learning_rate:g}.")
    if options.optimizer == "lbfgs" and options.learning_rate != _DEFAULT_LEARNING_RATE:
        raise InvalidInputError(
            "optimizer lbfgs chooses its step sizes by line search. Omit learning_rate."
        )


def _suggest_next_step(training: TrainingResult, gap_to_exact: float | None) -> str | None:
    """Return advice, if any: a stationary point need not be the global optimum."""
    if not training.best_run.converged:
        if training.options.optimizer == "adam":
            return "To converge, repeat with optimizer lbfgs and restarts 4."
        return "To resume, pass `parameters` as `values`."
    if gap_to_exact:
        return "More `restarts`, or a circuit with more layers, may get closer."
    if gap_to_exact is None and not training.options.restarts:
        return "This optimum may be local; `restarts` searches for others."
    return None


def _build_note(training: TrainingResult) -> str:
    sentences = []
    if training.best_run.was_perturbed:
        sentences.append("The initial point was stationary, so it was perturbed.")
    if training.timed_out:
        sentences.append("The deadline was reached, so this is the best point so far.")
    if gap_to_exact := training.gap_to_exact:
        extremum = "highest" if training.options.maximize else "lowest"
        sentences.append(
            f"This is {gap_to_exact:.2g} short of the Hamiltonian's {extremum} energy."
        )
    if suggestion := _suggest_next_step(training, gap_to_exact):
        sentences.append(suggestion)
    if training.options.optimizer == "adam":
        sentences.append("Resuming resets momentum.")
    return " ".join(sentences)


def _describe_bitstrings(
    trained_circuit: Circuit, terms: list[Term], options: TrainingOptions, context: ExecutionContext
) -> OptionalTrainingFields:
    """Rank the trained state's bitstrings, if the Hamiltonian is diagonal and not constant."""
    if not (is_diagonal(terms) and any(term.pauli for term in terms)):
        return {}
    try:
        ranking = rank_bitstrings(
            trained_circuit, terms, options.precision, options.maximize, copy_with_grace(context)
        )
    except LimitExceededError:
        context.add_warning(
            "Ranking the bitstrings exceeded the time or memory limit. Simulate circuit_id for "
            "them."
        )
        return {}
    fields: OptionalTrainingFields = {
        "bitstrings": ranking.most_probable,
        "best_bitstring": ranking.best,
    }
    if len(ranking.wires) < trained_circuit.n_wires:
        fields["bitstring_wires"] = ranking.wires
    return fields


def _defer_losses(losses: RealVector | None) -> LazyValue:
    if losses is None:
        return LazyValue(min_json_bytes=0, held_bytes=0, render=None)
    return LazyValue(min_json_bytes=4 * len(losses), held_bytes=losses.nbytes, render=losses.tolist)


def _describe_execution(precision: str) -> TrainingExecution:
    return {
        "executor": "ketlab_adjoint",
        "backend": "ketlab",
        "mode": "statevector",
        "world_size": 1,
        "node_count": 1,
        "accuracy": create_unmeasured_accuracy(),
        "precision": precision,
        "exactness": "exact",
    }


@define_local_tool("Train a circuit's symbols")
def train_parameters_tool(
    call: ToolCall,
    circuit: CircuitSource,
    hamiltonian: HamiltonianArgument,
    circuit_format: CircuitFormat = "auto",
    values: Annotated[
        OptionalSymbolValues, Field(description="Initial radians by symbol name; 0 by default.")
    ] = None,
    steps: Annotated[
        Integer | None,
        Field(description="Step limit per run; by default 50 for adam, 1000 for lbfgs."),
    ] = None,
    learning_rate: Annotated[
        Number, Field(description="adam's step size; omit for lbfgs.")
    ] = _DEFAULT_LEARNING_RATE,
    optimizer: Annotated[
        Literal["adam", "lbfgs"], Field(description="Prefer lbfgs, which converges fully.")
    ] = "adam",
    maximize: MaximizeFlag = False,
    restarts: Annotated[
        Integer, Field(description="Up to 1,000 more runs, from random starts.")
    ] = 0,
    seed: Annotated[Integer, Field(description="Seeds restarts and perturbations.")] = 0,
    precision: PrecisionArgument = None,
    device: Annotated[Literal["cpu", "cuda"], Field(description="cuda runs on a GPU.")] = "cpu",
    image: ImageFlag = False,
) -> TrainResponse:
    """Minimise a Hamiltonian's energy over the circuit's symbols, with exact gradients. A start
    with zero gradient is perturbed. circuit_id is the circuit bound to best_parameters. A diagonal
    Hamiltonian also gives the likeliest bitstrings with their costs, and best_bitstring."""
    if call.settings.max_train_seconds is not None:
        call.context.deadline_setting = "max_train_seconds"
    source, operator = load_energy_problem(call, circuit, circuit_format, hamiltonian)
    initial_values = values or {}
    source.check_symbol_names(initial_values)
    allow_double = not precision
    # The L-BFGS line search compares energies that differ by less than single-precision rounding.
    if not precision and optimizer == "lbfgs":
        precision = DOUBLE
    precision = precision or choose_precision(
        source, operator.terms, device, "Training", call.context
    )
    steps = _DEFAULT_STEPS[optimizer] if steps is None else steps
    options = TrainingOptions(
        optimizer, steps, learning_rate, maximize, restarts, seed, precision, device
    )
    _validate_options(options)
    check_spin_order(source, operator.terms, call.context)
    if 0 < len(initial_values) < len(source.symbols):
        call.context.add_warning("Symbols missing from `values` started at 0.")
    training = train_parameters(
        source, operator.terms, initial_values, options, call.context, allow_double=allow_double
    )

    run = training.best_run
    zero_gradient_symbols = compress(source.symbols, run.zero_gradient_mask)
    if stalled_symbols := [name for name in zero_gradient_symbols if name in initial_values]:
        call.context.add_warning(
            f"The symbols {format_value(stalled_symbols)} had zero gradient throughout, so they "
            "kept their initial values. Unless this stationary point is their optimum, start "
            "them elsewhere."
        )
    best_parameters = training.get_parameter_values(run.best)
    trained_circuit = source.bind_symbols(best_parameters)
    optional_fields = _describe_bitstrings(trained_circuit, operator.terms, options, call.context)
    if training.timed_out:
        optional_fields["partial"] = True
    if restarts:
        restart_losses = training.to_reported_energies(training.lowest_energies)
        optional_fields["restart_losses"] = restart_losses.tolist()
    raw_losses = run.losses
    losses = None if raw_losses is None else training.to_reported_energies(raw_losses)
    energies = np.array([point.energy for point in (run.start, run.final, run.best)])
    initial_loss, final_loss, best_loss = training.to_reported_energies(energies).tolist()

    def plot_losses() -> bytes:
        step_losses = [initial_loss] if losses is None else losses
        return visualization.plot_loss_curve(
            [*step_losses, final_loss], best_loss, maximize=maximize
        )

    attach_image(call, image, plot_losses)
    return {
        "initial_loss": initial_loss,
        "final_loss": final_loss,
        "best_loss": best_loss,
        "losses": _defer_losses(losses),
        "completed_steps": run.step_count,
        "parameters": training.get_parameter_values(run.final),
        "initial_parameters": training.get_parameter_values(run.start),
        "best_parameters": best_parameters,
        "gradient_norm": float(f"{run.gradient_norm:.4g}"),
        "converged": run.converged,
        "stop_reason": "deadline" if training.timed_out else run.stop_reason,
        "nudged": run.was_perturbed,
        **optional_fields,
        "circuit": describe_identity(source),
        "circuit_id": call.store_circuit(trained_circuit),
        "source_circuit_id": call.store_circuit(source),
        "execution": _describe_execution(training.options.precision),
        **describe_operator(operator),
        "note": _build_note(training),
    }
