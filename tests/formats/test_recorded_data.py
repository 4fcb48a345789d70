"""Recorded calls and QASMBench programs, read from the shared data directory if it exists."""

import subprocess
import sys

import numpy as np
import pytest
from qiskit import qasm2, qasm3

from tests.support import oracle
from tests.support.client import INVALID_INPUT, KETLAB_COMMAND, SHARED, needs_shared

pytestmark = needs_shared
QASMBENCH_DIRECTORY = SHARED / "data" / "qasmbench"
INVALID_PROGRAM = "vqe_uccsd_n4"
DYNAMIC_PROGRAMS = {"bb84_n8", "cc_n12", "inverseqft_n4", "qec_sm_n5", "seca_n11"}
DEEP_PROGRAMS = {"basis_trotter_n4", "dnn_n16", "dnn_n8", "hhl_n7", "ising_n66", "qft_n18"}
WIDE_PROGRAMS = {"ising_n26", "swap_test_n25"}
VALID_PROGRAMS = [
    path.stem for path in sorted(QASMBENCH_DIRECTORY.glob("*.qasm")) if path.stem != INVALID_PROGRAM
]


def mark_slow_cases(names, slow_names):
    """Return parameters for `names`, marking `slow_names`, which take the oracle many seconds."""
    return [
        pytest.param(name, marks=pytest.mark.slow if name in slow_names else ()) for name in names
    ]


def read_program(name):
    return (QASMBENCH_DIRECTORY / f"{name}.qasm").read_text()


def get_wire_count(name):
    return int(name.rpartition("_n")[2])


def test_recorded_calls_conform():
    command = [
        sys.executable,
        SHARED / "tools" / "conformance.py",
        SHARED / "data" / "conformance" / "local-tools.jsonl",
    ]
    result = subprocess.run([*command, "--", *KETLAB_COMMAND], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


async def test_invalid_program_error_reports_line_number(tools):
    line_number = next(
        number
        for number, text in enumerate(read_program(INVALID_PROGRAM).splitlines(), 1)
        if text.startswith("measure")
    )
    message = await tools.call_expecting_error(
        INVALID_INPUT, "analyze_circuit", read_program(INVALID_PROGRAM)
    )
    assert message.startswith(f"Line {line_number}: ")


@pytest.mark.parametrize("name", mark_slow_cases(VALID_PROGRAMS, DEEP_PROGRAMS))
async def test_valid_program_exports_load_in_strict_qiskit(tools, name):
    source = oracle.load_qasm2(read_program(name))
    for version, loads in ((2, lambda text: qasm2.loads(text, strict=True)), (3, qasm3.loads)):
        reply = await tools("emit_openqasm", read_program(name), version=version)
        exported = loads(await tools.get_full_field(reply, "text"))
        assert exported.num_qubits == source.num_qubits == get_wire_count(name)
        assert exported.count_ops().get("if_else") == source.count_ops().get("if_else")
        if get_wire_count(name) <= 12 and name not in DYNAMIC_PROGRAMS:
            oracle.assert_same_up_to_phase(
                oracle.compute_state(exported), oracle.compute_state(source)
            )


@pytest.mark.parametrize(
    "name",
    mark_slow_cases(
        [
            name
            for name in VALID_PROGRAMS
            if get_wire_count(name) <= 26 and name not in DYNAMIC_PROGRAMS
        ],
        WIDE_PROGRAMS,
    ),
)
async def test_static_program_results_match_qiskit(tools, rng, name):
    from qiskit import transpile
    from qiskit_aer import AerSimulator

    source = oracle.load_qasm2(read_program(name))
    wire_count = get_wire_count(name)
    unmeasured = transpile(
        oracle.remove_measurements(source).reverse_bits(),
        basis_gates=["u", "cx"],
        optimization_level=0,
    )
    unmeasured.save_statevector()
    expected = np.asarray(AerSimulator().run(unmeasured).result().get_statevector())

    indices = [*np.argpartition(abs(expected), -4)[-4:], *rng.integers(len(expected), size=40)]
    output = {"kind": "amplitudes", "bitstrings": [f"{index:0{wire_count}b}" for index in indices]}
    actual = np.array(await tools.simulate_value(read_program(name), output)) @ [1, 1j]
    np.testing.assert_allclose(actual, expected[indices], atol=2e-5 * abs(expected).max())

    wire_by_bit = {
        source.find_bit(item.clbits[0]).index: source.find_bit(item.qubits[0]).index
        for item in source.data
        if item.name == "measure"
    }
    reply = await tools("simulate_circuit", read_program(name), options={"shots": 4000, "seed": 1})
    row = reply["outputs"][0]
    assert row["wires"] == (
        [wire_by_bit.get(bit) for bit in range(source.num_clbits)]
        if wire_by_bit
        else list(range(wire_count))
    )
    (counts,) = row.get("value") or await tools.read_omitted_field(reply, "outputs[0].value")
    bit_indices = [k for k, wire in enumerate(row["wires"]) if wire is not None][:8]
    marginal_counts = {}
    for bits, count in counts.items():
        key = "".join(bits[k] for k in bit_indices)
        marginal_counts[key] = marginal_counts.get(key, 0) + count
    oracle.assert_counts_fit(
        marginal_counts, oracle.compute_marginal(expected, [row["wires"][k] for k in bit_indices])
    )
