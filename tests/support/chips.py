"""Test devices, and validity checks for circuits compiled to them."""

import math

from ketlab.formats.device.config import read_device_config
from ketlab.sandbox.backends import build_synthetic_config

CHIP = build_synthetic_config()
PULSES = ("X2P", "X2M", "Y2P", "Y2M")


def make_line_device(qubit_count):
    return {"edges": [[k, k + 1] for k in range(qubit_count - 1)]}


def make_lattice_config(rows, columns, rng, disabled_fraction=0.05):
    """Return a chip configuration with random calibration and some disabled qubits and couplers."""
    qubit_count = rows * columns
    edges = [(q, q + 1) for q in range(qubit_count) if (q + 1) % columns]
    edges += [(q, q + columns) for q in range(qubit_count - columns)]
    qubits = [f"Q{q}" for q in range(qubit_count)]
    couplers = {f"G{k}": [f"Q{a}", f"Q{b}"] for k, (a, b) in enumerate(edges)}

    def draw_calibration_table(names, low, high):
        return {"qubit_used": [*names], "param_list": rng.uniform(low, high, len(names)).tolist()}

    return {
        "disabledQubits": ",".join(q for q in qubits if rng.random() < disabled_fraction),
        "disabledCouplers": ",".join(
            coupler for coupler in couplers if rng.random() < disabled_fraction
        ),
        "overview": {"qubits": qubits, "coupler_map": couplers},
        "qubit": {"singleQubit": {"gate error": draw_calibration_table(qubits, 0.05, 0.3)}},
        "twoQubitGate": {"czGate": {"gate error": draw_calibration_table(couplers, 0.4, 3)}},
        "readout": {
            "readoutArray": {
                f"|{k}> readout fidelity": draw_calibration_table(qubits, 0.9, 0.995) for k in "01"
            }
        },
    }


def parse_qcis_instructions(qcis):
    for tokens in map(str.split, qcis.splitlines()):
        yield tokens[0], [int(token[1:]) for token in tokens[1:] if token[0] == "Q"]


def compute_error_cost(steps, chip):
    """Return -ln(success probability) of (mnemonic, qubits) steps, asserting that each is valid."""
    errors, readout, is_measuring = [], chip.readout_errors, False
    for mnemonic, qubits in steps:
        assert set(qubits) <= chip.gate_errors.keys()
        assert mnemonic in (*PULSES, "RZ", "CZ", "B", "I", "M")
        assert mnemonic == "M" or not is_measuring
        if mnemonic == "CZ":
            errors.append(chip.cz_errors[min(qubits), max(qubits)])
        elif mnemonic in PULSES:
            errors.append(chip.gate_errors[qubits[0]])
        elif is_measuring := mnemonic == "M":
            errors.append(readout[qubits[0]])
    return -sum(math.log(1 - error) for error in errors)


def assert_valid(reply, qcis, config):
    cost = compute_error_cost(parse_qcis_instructions(qcis), read_device_config(config))
    assert not reply["measured_qubits"] or math.isclose(
        reply["estimated_success"], math.exp(-cost), rel_tol=1e-5
    )
    assert reply["two_qubit_gates"] == qcis.count("CZ")
