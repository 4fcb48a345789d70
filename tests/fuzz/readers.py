"""The readers under test, and the invariants that each accepted input must satisfy."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from ketlab.circuit.analysis import analyze_circuit
from ketlab.circuit.gates import GATES
from ketlab.circuit.pauli import format_pauli_sum
from ketlab.circuit.topology import build_topology
from ketlab.compiler.passes.peephole import optimize_circuit
from ketlab.compiler.routing.strategies import route_circuit
from ketlab.errors import InvalidInputError, KetlabError, LimitExceededError, UnsupportedError
from ketlab.estimator.aggregation import aggregate_results
from ketlab.estimator.job_result import JobResult
from ketlab.estimator.manifest import complete_manifest
from ketlab.estimator.manifest_reader import read_manifest
from ketlab.formats.device.config import load_device_config
from ketlab.formats.files import AllowedDirectories
from ketlab.formats.hamiltonian.reader import read_operator
from ketlab.formats.ir.instructions import NON_GATE_OPCODES
from ketlab.formats.ir.writer import compute_content_hash, write_ir
from ketlab.formats.loader import CircuitResolver, load_circuit, load_cloud_source
from ketlab.formats.qasm.writer import write_qasm
from ketlab.formats.qcis.job import build_experiment_job, build_preparation_job
from ketlab.formats.qcis.writer import write_qcis
from tests.fuzz import documents, programs
from tests.fuzz.outcomes import assert_same_outcomes, compute_probabilities

_MAX_OPS = 2000  # larger circuits are expected to be slow
_KNOWN_OPCODES = {*GATES, *NON_GATE_OPCODES}


def _reject_circuit_id(name):
    raise InvalidInputError("No circuit has that id.")


_RESOLVER = CircuitResolver(_reject_circuit_id, AllowedDirectories())


def _read_circuit(source, context):
    return load_circuit(source, "auto", _RESOLVER, context).circuit


def _read_exported_text(text, context):
    try:
        return _read_circuit(text, context)
    except KetlabError as error:
        raise AssertionError(f"the reader rejected the writer's output: {error}") from None


def _check_qasm(circuit, version, context):
    from qiskit import qasm2

    text, renamed = write_qasm(circuit, version, context, whole_register=False)
    assert_same_outcomes(circuit, _read_exported_text(text, context), renamed)
    if version == 2 and len(circuit.bit_labels) < 64:
        qasm2.loads(text, include_path=(), strict=True)


def _check_qcis(circuit, context):
    if text := write_qcis(circuit, context):
        bits = [op.bit for op in circuit.ops if op.bit is not None]
        if len(bits) == len(set(bits)):  # QCIS drops a measurement whose bit is overwritten
            same_bits = sorted(bits) == list(range(len(bits)))
            assert_same_outcomes(circuit, _read_exported_text(text, context), with_bits=same_bits)


def _check_rewritten(circuit, rewritten, context):
    """Compare after an IR round trip, since a circuit_id or a saved file stores only the IR."""
    reloaded = _read_exported_text(write_ir(rewritten), context)
    if all(op.kraus != () and op.name in _KNOWN_OPCODES for op in circuit.ops if op.matrix is None):
        assert_same_outcomes(circuit, reloaded)


def _check_routed(circuit, context):
    if circuit.n_wires <= 6:
        line = build_topology("line", circuit.n_wires)
        _check_rewritten(
            circuit, route_circuit(circuit, line, "persistent_layout", context).circuit, context
        )


def _check_circuit(source, circuit, context):
    if len(circuit.ops) > _MAX_OPS:
        return _make_tool_caller()
    reloaded = _read_exported_text(write_ir(circuit), context)
    assert compute_content_hash(reloaded) == compute_content_hash(circuit), (
        "the hash changes on a round trip"
    )
    assert analyze_circuit(reloaded) == analyze_circuit(circuit), (
        "the analysis changes on a round trip"
    )
    assert [op[:5] for op in reloaded.ops] == [op[:5] for op in circuit.ops], "an op changes"
    assert reloaded.bit_labels == circuit.bit_labels, "the bits change on a round trip"
    assert len(set(circuit.bit_labels)) == len(circuit.bit_labels), "two bits have one name"
    for check in (
        lambda: _check_qasm(circuit, 3, context),
        lambda: _check_qasm(circuit, 2, context),
        lambda: _check_qcis(circuit, context),
        lambda: _check_rewritten(circuit, optimize_circuit(circuit, context), context),
        lambda: _check_routed(circuit, context),
        lambda: build_experiment_job(load_cloud_source(source, _RESOLVER, context), context),
        lambda: build_preparation_job(load_cloud_source(source, _RESOLVER, context), context),
    ):
        with suppress(InvalidInputError, UnsupportedError, LimitExceededError):
            check()
    return partial(_call_with_circuit, circuit)


async def _check_simulated(circuit, run):
    values = dict.fromkeys(circuit.symbols, 0.7)
    arguments = {"circuit": write_ir(circuit), "values": values}
    await run.call_tool("simulate_circuit_tool", arguments)
    arguments["outputs"] = [{"kind": "probabilities"}]
    arguments["options"] = {"mode": run.rng.choice(("auto", "density_matrix"))}
    reply = await run.call_tool("simulate_circuit_tool", arguments)
    is_exact = reply.get("execution", {}).get("exactness") == "exact"
    if is_exact and (expected := compute_probabilities(circuit.bind_symbols(values))) is not None:
        difference = np.abs(expected - reply["outputs"][0]["value"]).max()
        assert difference < 1e-3, f"{arguments['options']} gives incorrect probabilities"


async def _call_with_circuit(circuit, run):
    arguments = {"circuit": write_ir(circuit)}
    for name in ("analyze_circuit", "describe_layers", "emit_openqasm", "emit_qcis"):
        await run.call_tool(f"{name}_tool", arguments)
    for drawing_format in ("text", "svg"):
        await run.call_tool("draw_circuit_tool", arguments | {"format": drawing_format})
    if circuit.n_wires <= 8:
        await run.call_tool("route_circuit_tool", arguments)
        await _check_simulated(circuit, run)


def _make_tool_caller(*calls):
    async def call_tools(run):
        for tool, arguments in calls:
            await run.call_tool(tool, arguments)

    return call_tools


def _check_hamiltonian(source, operator, context):
    text = format_pauli_sum(operator.terms)
    reloaded = read_operator(text, "hamiltonian", operator.n_wires, context)
    assert reloaded.terms == operator.terms, "the terms change on a round trip"
    json.dumps(operator, allow_nan=False)
    calls = [("build_circuit_tool", {"template": "trotter", "hamiltonian": text, "time": 1})]
    if operator.n_wires <= 6:
        calls.append(("solve_hamiltonian_tool", {"hamiltonian": text}))
    return _make_tool_caller(*calls)


def _check_device(source, device, context):
    error_rates = [*device.gate_errors.values(), *device.cz_errors.values()]
    error_rates += device.readout_errors.values()
    assert all(0 <= rate <= 1 for rate in error_rates if rate is not None), (
        "an error rate is outside [0, 1]"
    )
    assert all(a < b and {a, b} <= {*device.gate_errors} for a, b in device.cz_errors), (
        "a coupler is unordered or has an unknown qubit"
    )
    circuit = "H Q0\nCX Q0 Q1\nRY Q1 0.3\nCX Q1 Q2\nM Q0 Q2"
    return _make_tool_caller(
        ("compile_for_device_tool", {"circuit": circuit, "device": source, "effort": "low"}),
        ("simulate_circuit_tool", {"circuit": "X2P Q0\nM Q0", "noise": {"device": source}}),
    )


def _check_manifest(source, manifest, context):
    readout = {str(qubit): list(pair) for qubit, pair in manifest.readout.items()}
    document = complete_manifest(
        manifest.to_json(), manifest.submission_statuses, manifest.simulator, readout
    )
    assert read_manifest(document, context) == manifest, "the manifest changes on a round trip"
    for index in range(manifest.circuit_count):
        results = [
            (job, JobResult(list(job.qubits), [[k] * len(job.qubits) for k in (0, 0, 1)], None))
            for job in manifest.jobs
            if job.circuit_index == index
        ]
        estimate = aggregate_results(manifest, results, context)
        assert math.isfinite(estimate["value"] + estimate["standard_error"]), (
            "a value is not finite"
        )
    return _make_tool_caller(("get_quantum_expectation_result", {"manifest": source}))


class Reader(NamedTuple):
    """A fuzz target.

    `check` asserts invariants on the parsed value, and returns a coroutine function that passes
    the value to the tools.
    """

    generate: Callable
    read: Callable
    check: Callable


READERS = {
    "qasm": Reader(programs.generate_qasm, _read_circuit, _check_circuit),
    "qcis": Reader(programs.generate_qcis, _read_circuit, _check_circuit),
    "ir": Reader(documents.generate_ir, _read_circuit, _check_circuit),
    "qir": Reader(documents.generate_qir, _read_circuit, _check_circuit),
    "hamiltonian": Reader(
        documents.generate_hamiltonian,
        lambda source, context: read_operator(source, "hamiltonian", None, context),
        _check_hamiltonian,
    ),
    "chip": Reader(
        documents.generate_device,
        lambda source, context: load_device_config(source, AllowedDirectories(), context),
        _check_device,
    ),
    "manifest": Reader(documents.generate_manifest, read_manifest, _check_manifest),
}
