"""MCP prompts that list the tool calls of common workflows.

The function names, parameters and docstrings are published to clients. A client may never load a
prompt, so no rule may be stated only here.
"""

import json
from collections.abc import Callable, Sequence

from fastmcp.exceptions import PromptError

_EXPORT_CALL_BY_FORMAT = {
    "openqasm3": "emit_openqasm_tool with version 3",
    "openqasm2": "emit_openqasm_tool with version 2",
    "qcis": "emit_qcis_tool",
}


def _format_code_block(text: str) -> str:
    """Wrap `text` in a fence longer than any run of backticks in it, so it cannot end the block."""
    fence = "```"
    while fence in text:
        fence *= 2
    return f"{fence}\n{text}\n{fence}"


def build_and_analyze_circuit(circuit_description: str) -> str:
    """Write a circuit from a description, then analyze, draw and simulate it."""
    return (
        f"Build this quantum circuit:\n{_format_code_block(circuit_description)}\n"
        "1. Use build_circuit_tool if a template matches. Otherwise write OpenQASM 3.\n"
        "2. Call analyze_circuit_tool, and use the returned circuit_id in later calls.\n"
        "3. Call draw_circuit_tool and simulate_circuit_tool, and check both results against the "
        "description.\n"
        "4. Report the width, depth, gate counts and outcomes. Wire 0 is the leftmost bit."
    )


def compile_for_topology(circuit: str, topology: str = "line") -> str:
    """Optimize a circuit and route it onto a topology."""
    return (
        f"Route this circuit onto the topology {json.dumps(topology)}:\n"
        f"{_format_code_block(circuit)}\n"
        "1. Call optimize_circuit_tool.\n"
        "2. Call route_circuit_tool with the returned circuit_id, that topology, and strategy "
        "best.\n"
        "3. Call compare_topologies_tool to check whether another topology has a lower cost.\n"
        "4. Report swap_count, the initial and final layouts, and the depth before and after."
    )


def export_circuit(circuit: str, target_format: str = "openqasm3") -> str:
    """Export a circuit as openqasm3, openqasm2 or qcis."""
    export_call = _EXPORT_CALL_BY_FORMAT.get(target_format.strip().lower())
    if export_call is None:
        raise PromptError(f"target_format must be one of {', '.join(_EXPORT_CALL_BY_FORMAT)}.")
    return (
        f"Export this circuit:\n{_format_code_block(circuit)}\n"
        "1. Call inspect_parameters_tool. Only OpenQASM 3 supports symbolic parameters; for the "
        "other formats, ask for their values and call bind_parameters_tool.\n"
        f"2. Call {export_call}, passing the circuit_id.\n"
        "3. Show the returned text unchanged, and say which wires it measures."
    )


def run_vqe(hamiltonian: str) -> str:
    """Find a Hamiltonian's ground state variationally, and check it against the exact energy."""
    return (
        "Find the ground state of this Hamiltonian. Pass it to the tools unchanged:\n"
        f"{_format_code_block(hamiltonian)}\n"
        "1. Call solve_hamiltonian_tool for the exact energy and the number of qubits.\n"
        "2. Call build_circuit_tool with template uccsd for a molecule (the ground state's most "
        "probable bitstring gives the electron count and spin order), or hardware_efficient "
        "otherwise.\n"
        "3. Call train_parameters_tool with optimizer lbfgs, restarts 4 and image true. If the "
        "trained energy is above the exact energy, add layers.\n"
        "4. Report both energies, their difference, and the trained circuit_id."
    )


def run_qaoa(graph: str, layers: int = 2) -> str:
    """Find a graph's maximum cut with QAOA."""
    return (
        f"Find the maximum cut of this graph:\n{_format_code_block(graph)}\n"
        f"1. Call build_circuit_tool with template qaoa, layers {layers}, and the edges as [a, b] "
        "or [a, b, weight], with nodes numbered from 0.\n"
        "2. Call train_parameters_tool with the returned circuit_id and hamiltonian, and "
        "optimizer lbfgs. Do not pass initial values.\n"
        "3. Report best_bitstring: character k is the partition of node k, and the cost is the "
        "negated cut weight. solve_hamiltonian_tool can confirm that the cut is optimal."
    )


def run_on_hardware(circuit: str, backend: str = "tianyan176", observable: str = "") -> str:
    """Compile a circuit for Tianyan hardware, simulate it, and submit it once the user agrees."""
    introduction = (
        f"Run this circuit on the backend {json.dumps(backend)}:\n{_format_code_block(circuit)}\n"
    )
    calibration_step = (
        "1. Call get_quantum_backend with include_calibration true, to get a device_id.\n"
    )
    if observable.strip():
        return (
            f"{introduction}Measure this observable:\n{_format_code_block(observable)}\n"
            f"{calibration_step}"
            "2. Preview estimate_quantum_expectation with that device, and shots or a precision. "
            "zne mitigates gate errors, and triples the number of jobs.\n"
            "3. Show the user the jobs, total shots and prediction. Wait for their consent.\n"
            "4. Repeat the call with dry_run false, allow_hardware true and a new request_id.\n"
            "5. Call get_quantum_expectation_result with the estimate_id and wait_seconds. Report "
            "value ± standard_error together with raw_value and the prediction."
        )
    return (
        f"{introduction}{calibration_step}"
        "2. Call compile_for_device_tool with that device and measure true.\n"
        "3. Call simulate_circuit_tool with the returned circuit_id and noise "
        '{"device": device_id}.\n'
        "4. Show the user the backend, shots, estimated_success and the simulated counts. Wait for "
        "their consent.\n"
        "5. Call submit_quantum_experiment with allow_hardware true and a new request_id.\n"
        "6. Call get_quantum_experiment_result with wait_seconds, and compare its counts with the "
        "simulated counts."
    )


# Keyed by the toolsets that the prompts require.
PROMPTS: dict[tuple[str, ...], Sequence[Callable[..., str]]] = {
    ("local",): (
        build_and_analyze_circuit,
        compile_for_topology,
        export_circuit,
        run_vqe,
        run_qaoa,
    ),
    ("local", "cloud"): (run_on_hardware,),
}
