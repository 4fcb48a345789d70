"""Random gate lists, ir, Hamiltonians, devices and manifests, most of them valid."""

import numpy as np

from ketlab.circuit.gates import GATES
from ketlab.circuit.pauli import Term, get_pauli_wires
from ketlab.estimator.grouping import group_terms
from ketlab.estimator.jobs import (
    UNFOLDED_FACTORS,
    ZNE_FOLD_FACTORS,
    MeasurementJob,
    normalize_observable,
)
from ketlab.estimator.manifest import (
    JobSubmissionStatus,
    Manifest,
    complete_manifest,
    select_readout_fidelities,
)
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import load_settings
from tests.support import circuits
from tests.support.chips import make_lattice_config
from tests.support.circuits import make_expression, make_gate, make_matrix_gate, make_symbol

_SETTINGS = load_settings()
_SYMBOLS = ("a", "b", "θ[0]", "pi", "q", "a b", "$x$", "<i>")
_METADATA_CHOICES = (
    {},
    {},
    {"note": [1, {"a": None}]},
    {"duration": "30ns"},
    {"z": {"$complex": [1, 2]}},
)


def _create_numpy_rng(rng):
    return np.random.default_rng(rng.getrandbits(32))


def _encode_tensor(data):
    cells = [{"$complex": [z.real, z.imag]} for z in data.ravel().tolist()]
    return {"$tensor": {"dtype": "complex128", "shape": list(data.shape), "data": cells}}


def _draw_unitary(rng, n_wires):
    components = _create_numpy_rng(rng).normal(size=(1 << n_wires, 1 << n_wires, 2))
    if rng.random() < 0.3:  # degenerate eigenvalues are where decompositions fail
        return np.eye(1 << n_wires, dtype=complex)[np.argsort(components[0, :, 0])]
    return np.linalg.qr(components @ [1, 1j])[0]


def _draw_angle(rng, symbols, depth=2):
    selector = rng.random()
    if selector < 0.15 and depth:
        op = rng.choice(("add", "sub", "mul", "neg"))
        return make_expression(
            op, *(_draw_angle(rng, symbols, depth - 1) for _ in range(1 + (op != "neg")))
        )
    if selector < 0.5 and symbols:
        return make_symbol(rng.choice(symbols))
    if selector > 0.97:
        return {"$tensor": {"dtype": rng.choice(("float", "int8")), "shape": [], "data": 2}}
    return rng.choice((rng.uniform(-7, 7), rng.randint(-4, 4) * np.pi / 2, rng.randint(-2, 2)))


def _draw_gate_entry(rng, n_wires, symbols):
    gate = rng.choice([candidate for candidate in GATES.values() if candidate.arity <= n_wires])
    wires, selector = rng.sample(range(n_wires), gate.arity), rng.random()
    if selector < 0.1:
        return make_gate(rng.choice(("measure", "measure", "reset", "barrier")), wires[:1])
    if selector < 0.2:
        matrix = _draw_unitary(rng, len(wires))
        entry = make_matrix_gate(matrix, wires, rng.choice(("any", "mine", "<b>")))
        pairs = np.stack([matrix.real, matrix.imag], -1).round(6).tolist()
        return entry | {"gate": rng.choice((entry["gate"], _encode_tensor(matrix), pairs))}
    if gate.kraus:
        return make_gate(gate.name, wires, rng.choice((0, 1, rng.random())))
    return make_gate(gate.name, wires, *(_draw_angle(rng, symbols) for _ in gate.params))


def generate_qir(rng, n_wires=None):
    n_wires, symbols = n_wires or rng.randint(1, 4), rng.sample(_SYMBOLS, rng.choice((0, 0, 2)))
    return [_draw_gate_entry(rng, n_wires, symbols) for _ in range(rng.randint(1, 6))]


def _draw_instruction(rng, entry):
    metadata, matrix = dict(rng.choice(_METADATA_CHOICES)), entry.get("gate")
    clauses = [[[rng.randrange(3), rng.randrange(2)] for _ in range(k)] for k in (1, 2)]
    match rng.randrange(16):
        case 0:
            metadata["conditions"] = rng.choice(clauses)
        case 1:
            metadata["condition_clauses"] = clauses
        case 2 | 3 | 4 if matrix:
            kraus_operators = [_draw_unitary(rng, len(entry["index"])) * 0.5**0.5 for _ in range(2)]
            matrix, metadata["is_channel"] = [*map(_encode_tensor, kraus_operators)], True
        case 5:
            metadata[rng.choice(("is_dynamic", "is_channel"))] = rng.random() < 0.5
    if entry["name"] == "measure":
        metadata |= {"is_dynamic": True, "classical_bit": rng.randrange(3)}
    instruction = {
        "opcode": entry["name"],
        "wires": entry["index"],
        "params": entry.get("parameters", {}),
    }
    return instruction | {"matrix": matrix, "metadata": metadata}


def generate_ir(rng):
    n_wires = rng.randint(1, 4)
    wires = rng.sample(range(n_wires), rng.randint(1, n_wires))
    kind = rng.choice(("counts", "sample", "probabilities", "expectation_ps", "expectation_z"))
    name = "".join(rng.choices("xyz", k=len(wires)))
    registers = [{"name": rng.choice(_SYMBOLS), "size": size} for size in (2, None, 1)]
    optional = {
        "shape": [1, 1 << n_wires],
        "dtype": "complex128",
        "observables": [{"name": name, "wires": wires, "coefficient": _draw_angle(rng, ("a",))}],
        "measurements": [{"kind": kind, "wires": wires, "shots": 5, "metadata": {"x": wires[:1]}}],
        "metadata": {"classical_registers": registers, **rng.choice(_METADATA_CHOICES)},
    }
    return circuits.make_ir(
        n_wires,
        instructions=[_draw_instruction(rng, entry) for entry in generate_qir(rng, n_wires)],
        **{key: value for key, value in optional.items() if rng.random() < 0.3},
    )


def _draw_terms(rng, n_wires):
    """Yield each term as (weight, dense label, (wire, letter) factors)."""
    for _ in range(rng.randint(1, 5)):
        label = "".join(rng.choices("IIXYZ", k=n_wires))
        weight = rng.choice((1, -2, 0, 1e-7, round(rng.gauss(), 3), rng.gauss()))
        yield weight, label, tuple(pair for pair in enumerate(label) if pair[1] != "I")


def _format_factors(factors, template, separator):
    return separator.join(template.format(wire=wire, letter=letter) for wire, letter in factors)


def generate_hamiltonian(rng, n_wires=None):
    n_wires = n_wires or rng.randint(1, 5)
    terms = list(_draw_terms(rng, n_wires))
    pairs = [(label, complex(weight)) for weight, label, _ in terms]
    sparse = [
        (weight, _format_factors(factors, "{letter}{wire}", " ")) for weight, _, factors in terms
    ]
    calls = [
        (weight, _format_factors(factors, "qml.Pauli{letter}({wire})", " @ ") or "I()")
        for weight, _, factors in terms
    ]
    triples = [
        (_format_factors(factors, "{letter}", ""), get_pauli_wires(factors), weight)
        for weight, _, factors in terms
    ]
    labels, weights = map(list, zip(*pairs, strict=True))
    forms = (
        [{"pauli": label, "coefficient": weight} for weight, label, _ in terms],
        [
            {"pauli": text or "I", "coefficient": {"$complex": [weight, 0]}}
            for weight, text in sparse
        ],
        [[text or "I", weight] for weight, text in sparse],
        " + ".join(f"{weight} {text}" for weight, text in sparse),
        "H = 2 (" + " − ".join(f"{weight}·{label}/2" for weight, label, _ in terms) + ")",
        " +\n".join(f"{complex(weight)} [{text}]" for weight, text in sparse),
        " + ".join(f"QubitOperator('{text}', {weight})" for weight, text in sparse),
        " + ".join(f"{weight} * ({text})" for weight, text in calls),
        rng.choice((f"{pairs}", f"SparsePauliOp.from_list({pairs})")),
        f"SparsePauliOp({labels},\n coeffs=np.array({weights}))",
        f"SparsePauliOp.from_sparse_list({triples}, num_qubits={n_wires})",
    )
    return rng.choice(forms)


def generate_device(rng):
    config = make_lattice_config(
        rng.randint(1, 3), rng.randint(2, 4), _create_numpy_rng(rng), disabled_fraction=0.1
    )
    if rng.random() < 0.2:
        couplers = config["overview"]["coupler_map"].values()
        return {"edges": [[int(name[1:]) for name in endpoints] for endpoints in couplers]}
    table = config["twoQubitGate"]["czGate"]["gate error"]
    error_rates = (
        rng.choice((rate, rate, rate, str(rate), None, "", 0, 100)) for rate in table["param_list"]
    )
    table["param_list"] = list(error_rates)
    return config | {"calibrationTime": "2026-01-01 00:00:00"}


def _draw_submission_status(rng):
    submitted = JobSubmissionStatus("submitted", str(rng.getrandbits(60)))
    return rng.choice(
        [*[submitted] * 9, JobSubmissionStatus(), JobSubmissionStatus("unknown", None, "TIMEOUT")]
    )


def generate_manifest(rng):
    version, circuit_count = rng.randint(1, 2), rng.randint(1, 2)
    observable = normalize_observable(
        [Term(factors, float(weight)) for weight, _, factors in _draw_terms(rng, 3)]
    )
    grouping = rng.choice(("none", "qubit_wise")[:version])
    groups = dict(group_terms(observable, grouping, ExecutionContext.create_standalone(_SETTINGS)))
    layout = rng.sample(range(9), 3) if version > 1 else range(3)
    folds = rng.choice((UNFOLDED_FACTORS, ZNE_FOLD_FACTORS)[:version])
    jobs = [
        MeasurementJob(
            index, basis, tuple(layout[wire] for wire in get_pauli_wires(basis)), fold, 100
        )
        for index in range(circuit_count)
        for basis in groups
        for fold in folds
    ]
    statuses = [_draw_submission_status(rng) for _ in jobs]
    planned = Manifest(
        version, observable, circuit_count, grouping, groups, jobs, statuses
    ).to_json()
    fidelities = rng.choice(({}, dict.fromkeys(range(9), (0.98, 0.93))))
    return complete_manifest(
        planned, statuses, not fidelities, select_readout_fidelities(planned, fidelities)
    )
