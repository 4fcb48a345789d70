"""The device compiler compared with Qiskit's transpiler."""

import json
import re
import time
from statistics import geometric_mean

from qiskit import QuantumCircuit, qasm2, transpile
from qiskit.circuit import Measure, Parameter, library
from qiskit.circuit.random import random_circuit
from qiskit.transpiler import InstructionProperties, Target

from ketlab.formats.device.config import read_device_config
from tests.benchmarks.harness import start_server, time_tool_call
from tests.support import oracle
from tests.support.chips import CHIP, compute_error_cost, parse_qcis_instructions
from tests.support.client import SHARED, ToolClient

_MNEMONICS = {"sx": "X2P", "rz": "RZ", "cz": "CZ", "measure": "M", "barrier": "B"}


def _build_qiskit_target(chip):
    target = Target(num_qubits=max(chip.gate_errors) + 1)
    directed_cz_errors = {
        pair[::direction]: error for pair, error in chip.cz_errors.items() for direction in (1, -1)
    }
    for gate, errors in (
        (library.CZGate(), directed_cz_errors),
        (library.SXGate(), {(q,): error for q, error in chip.gate_errors.items()}),
        (library.RZGate(Parameter("angle")), {(q,): 0 for q in chip.gate_errors}),
        (Measure(), {(q,): error for q, error in chip.readout_errors.items()}),
    ):
        target.add_instruction(gate, {k: InstructionProperties(error=e) for k, e in errors.items()})
    return target


def _load_qasmbench_circuits():
    """Yield the QASMBench circuits with 4 to 19 qubits that Tianyan could run."""
    for path in sorted((SHARED / "data/qasmbench").glob("*.qasm")):
        if 4 <= int(re.search(r"_n(\d+)", path.name)[1]) <= 19 and "uccsd" not in path.name:
            circuit = oracle.load_qasm2(path.read_text()).remove_final_measurements(inplace=False)
            if not {"measure", "reset", "if_else"} & circuit.count_ops().keys():
                yield path.stem, circuit


def _draw_held_out_circuits(rng):
    """Yield families the compiler was not tuned on, as cx and u gates to hide their structure."""

    def draw_maxcut(qubit_count):
        circuit = QuantumCircuit(qubit_count)
        circuit.h(range(qubit_count))
        edges = [rng.permutation(qubit_count)[:2].tolist() for _ in range(2 * qubit_count)]
        for gamma, beta in rng.uniform(0.2, 1.2, (2, 2)):
            for edge in edges:
                circuit.rzz(gamma, *edge)
            circuit.rx(beta, range(qubit_count))
        return circuit

    def bind_random_angles(circuit):
        return circuit.assign_parameters(rng.uniform(-3, 3, circuit.num_parameters))

    oracle_gate = QuantumCircuit(5).compose(library.ZGate().control(4, annotated=False))
    for name, circuit in {
        "quantum volume 6": library.quantum_volume(6, seed=rng),
        "quantum volume 12": library.quantum_volume(12, 6, seed=rng),
        "random 9": random_circuit(9, 12, max_operands=3, seed=int(rng.integers(1 << 30))),
        "random 19": random_circuit(19, 8, max_operands=2, seed=int(rng.integers(1 << 30))),
        "MaxCut 14": draw_maxcut(14),
        "full ansatz 8": bind_random_angles(library.efficient_su2(8, entanglement="full", reps=2)),
        "ring ansatz 15": bind_random_angles(library.efficient_su2(15, entanglement="circular")),
        "line ansatz 18": bind_random_angles(library.real_amplitudes(18)),
        "feature map 7": bind_random_angles(library.zz_feature_map(7)),
        "Grover 5": library.grover_operator(oracle_gate),
    }.items():
        yield name, transpile(circuit, basis_gates=["cx", "u"], optimization_level=0)


def _compile_with_qiskit(circuit, target, chip, seed):
    """Return the CZ count, error cost and seconds of Qiskit's level 3."""
    start = time.perf_counter()
    result = transpile(circuit, target=target, optimization_level=3, seed_transpiler=seed)
    seconds = time.perf_counter() - start
    steps = [
        (_MNEMONICS[item.name], [result.find_bit(qubit).index for qubit in item.qubits])
        for item in result.data
    ]
    steps.sort(key=lambda step: step[0] == "M")
    return result.count_ops().get("cz", 0), compute_error_cost(steps, chip), seconds


async def benchmark_compiler(args, rng):
    """CZ gates and error cost against Qiskit level 3 on a calibrated Target."""
    config_path = next((SHARED / "data/tianyan").glob("config_*.json"), None)
    config = json.loads(config_path.read_text()) if config_path else CHIP
    chip = read_device_config(config)
    target = _build_qiskit_target(chip)
    async with start_server(transport=args.transport) as (client, _):
        for title, circuits in (
            ("QASMBench", _load_qasmbench_circuits()),
            ("Other families", _draw_held_out_circuits(rng)),
        ):
            print(f"\n## Compiling: {title}\n")
            print(
                "| Circuit | CZ | Qiskit's | Cost | Qiskit's | s | Qiskit's |\n|---|" + "--:|" * 6
            )
            ratios = []
            for name, circuit in circuits:
                circuit.measure_all()
                seed = int(rng.integers(1 << 30))
                seconds, reply = await time_tool_call(
                    client,
                    "compile_for_device",
                    circuit=qasm2.dumps(circuit),
                    device=config,
                    seed=seed,
                )
                assert reply["verification"]["verdict"] == "equivalent"
                cost = compute_error_cost(
                    parse_qcis_instructions(await ToolClient(client).get_full_field(reply, "qcis")),
                    chip,
                )
                cz_count = reply["two_qubit_gates"]
                qiskit_cz_count, qiskit_cost, qiskit_seconds = _compile_with_qiskit(
                    circuit, target, chip, seed
                )
                ratios.append((cz_count / qiskit_cz_count, cost / qiskit_cost))
                print(
                    f"| {name} | {cz_count} | {qiskit_cz_count} | {cost:.3f} | {qiskit_cost:.3f} "
                    f"| {seconds:.2f} | {qiskit_seconds:.2f} |",
                    flush=True,
                )
            if ratios:
                cz, cost = map(geometric_mean, zip(*ratios, strict=True))
                print(f"| **mean ratio** | **{cz:.2f}** | | **{cost:.2f}** | | | |")
