"""Run one accepted task on the engine, and format its result as Tianyan does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.device import Device
from ketlab.circuit.model import Circuit
from ketlab.engine.noise.models import DeviceNoise, ReadoutError
from ketlab.engine.options import SimulationOptions
from ketlab.engine.output_kinds import OutputRequest
from ketlab.engine.results import Distribution, ShotSamples
from ketlab.engine.simulate import simulate_circuit
from ketlab.formats.export import get_measured_wires
from ketlab.formats.qcis.reader import read_qcis
from ketlab.runtime.context import ExecutionContext
from ketlab.sandbox.backends import CHIP_CODE, SINGLE_AMPLITUDE_CODE
from ketlab.sandbox.switches import Switches

# As on Tianyan, a chip result with more measured qubits has shots but no probabilities.
_MAX_PROBABILITY_QUBITS = 12


def _correct_readout_errors(
    shot_bits: NDArray[np.uint8], readout_errors: Sequence[ReadoutError]
) -> dict[str, float]:
    """Invert each qubit's confusion matrix, then clip and renormalize, as Tianyan does."""
    qubit_count = len(readout_errors)
    outcomes = shot_bits @ (1 << np.arange(qubit_count))
    counts = np.bincount(outcomes, minlength=(1 << qubit_count)).reshape((2,) * qubit_count)
    probabilities = counts / len(shot_bits)
    # p01 is the probability of reading a 0 as 1, and p10 of reading a 1 as 0.
    for column, (p01, p10) in enumerate(readout_errors):
        inverse_confusion = np.linalg.pinv([[1 - p01, p10], [p01, 1 - p10]])
        axis = qubit_count - 1 - column  # column 0 is the least significant bit
        contracted = np.tensordot(inverse_confusion, probabilities, (1, axis))
        probabilities = np.moveaxis(contracted, 0, axis)
    clipped = probabilities.ravel().clip(0, 1)
    normalized = clipped / clipped.sum()
    return {
        f"{outcome:0{qubit_count}b}": probability
        for outcome, probability in enumerate(normalized.tolist())
    }


def _compute_frequencies(shot_bits: NDArray[np.uint8]) -> dict[str, float]:
    outcomes, counts = np.unique(shot_bits[:, ::-1], axis=0, return_counts=True)
    return {
        "".join(map(str, bits)): count / len(shot_bits)
        for bits, count in zip(outcomes.tolist(), counts.tolist(), strict=True)
    }


def _compute_zero_state_amplitude(
    circuit: Circuit, options: SimulationOptions, context: ExecutionContext
) -> complex:
    wires = tuple(range(circuit.n_wires))
    request = OutputRequest("amplitudes", wires, bitstrings=("0" * circuit.n_wires,))
    result = simulate_circuit(circuit, options, [request], context)
    amplitude: complex = np.asarray(result.values[0]).item()
    return amplitude


def run_task(
    qcis: str,
    backend_code: str,
    shots: int,
    seed: int,
    switches: Switches,
    chip: Device,
    context: ExecutionContext,
) -> dict[str, Any]:
    """Return the result's fields. In a `probability` key, the first measured qubit is rightmost."""
    circuit = read_qcis(qcis, context)
    qubits = tuple(wire for wire in get_measured_wires(circuit) if wire is not None)
    options = SimulationOptions(backend="ketlab", seed=seed)  # the sandbox never loads torch
    if backend_code == SINGLE_AMPLITUDE_CODE:
        # Tianyan's response format for this backend is unknown, so this one is invented.
        amplitude = _compute_zero_state_amplitude(circuit, options, context)
        return {"amplitude": [amplitude.real, amplitude.imag]}
    is_chip = backend_code == CHIP_CODE
    fits_probability_limit = len(qubits) <= _MAX_PROBABILITY_QUBITS
    requests = [OutputRequest("sample", qubits, shots=shots)]
    if switches.exact_probabilities and fits_probability_limit and not is_chip:
        requests.append(OutputRequest("probabilities", qubits[::-1]))
    noise = DeviceNoise(chip, switches.gate_noise, switches.readout_noise) if is_chip else None
    result = simulate_circuit(circuit, options._replace(noise=noise), requests, context)
    samples, *exact_outputs = result.values
    assert isinstance(samples, ShotSamples)
    shot_bits = samples.rows[samples.row_indices]
    probabilities = None
    if noise:
        if fits_probability_limit:
            readout_errors = [noise.get_readout_error(qubit) for qubit in qubits]
            probabilities = _correct_readout_errors(shot_bits, readout_errors)
    elif exact_outputs and isinstance(exact_outputs[0], Distribution):
        probabilities = {
            f"{outcome:0{len(qubits)}b}": probability
            for outcome, probability in enumerate(exact_outputs[0].to_dense().tolist())
            if probability
        }
    else:
        probabilities = _compute_frequencies(shot_bits)
    return {"resultStatus": [list(qubits), *shot_bits.tolist()], "probability": probabilities}
