"""Call each tool with arguments drawn from its schema, mostly valid so that its body is reached."""

import json
import re
from collections import defaultdict

from ketlab.engine.registry import MODES
from tests.fuzz import documents, programs
from tests.fuzz.mutation import EDGE_CASE_VALUES, mutate_input
from tests.support.circuits import UNITARIES, make_gate, make_symbol

TOOL_DEADLINE_SECONDS = 3  # a valid call may run until this deadline
_TOPOLOGIES = ("line", "ring", "grid", "heavy_hex")
_BACKENDS = (*["tianyan_sw", "tianyan176"] * 3, "tianyan_s", "tianyan_tn", "tianyan_sa")
_COMMON_OPTIONAL_ARGUMENTS = ("values", "outputs", "options", "shots", "dry_run", "allow_hardware")
_TEMPLATE_ARGUMENTS = {
    "hardware_efficient": ("n_qubits", "layers", "edges"),
    "qaoa": ("edges", "layers"),
    "trotter": ("hamiltonian", "time", "layers", "order"),
    "uccsd": ("n_qubits", "n_electrons", "spin_order"),
}


def _draw_from_schema(rng, schema):
    if "anyOf" in schema:
        return _draw_from_schema(rng, rng.choice(schema["anyOf"]))
    if "enum" in schema:
        return rng.choice(schema["enum"])
    match schema.get("type"):
        case "boolean":
            return rng.random() < 0.5
        case "integer":
            return schema.get("minimum", 0) + rng.choice((0, 1, 1, 2, 2, 3, 20))
        case "number":
            return rng.choice((0.01, 0.3, 1, 2.5))
        case "string":
            return f"{rng.choice(('é $x$ <b>', *'abcd名'))} {rng.getrandbits(24)}"
        case "array":
            return [_draw_from_schema(rng, schema["items"]) for _ in range(rng.randrange(4))]
    return {}


class _ArgumentGenerator:
    """Draws the arguments of one call, with a consistent wire count and symbols."""

    def __init__(self, rng, tool, ids):
        self._rng = rng
        self._ids = ids
        self._wire_count = rng.randint(2, 5)
        needs_symbols = re.match("bind|train|sweep", tool) or rng.random() < 0.15
        self._symbols = ["a", "b"][: rng.randint(1, 2)] if needs_symbols else []
        self._swept_symbols = self._symbols[:1] if tool.startswith("sweep") else []
        self._has_measurements = re.match("submit", tool) or rng.random() < 0.3

    def draw_wires(self):
        return self._rng.sample(range(self._wire_count), self._rng.randint(1, self._wire_count))

    def _draw_gate(self):
        rng = self._rng
        gate = rng.choice(
            [candidate for candidate in UNITARIES if candidate.arity <= self._wire_count]
        )
        angles = (rng.uniform(-4, 4) for _ in gate.params)
        return make_gate(gate.name, rng.sample(range(self._wire_count), gate.arity), *angles)

    def _draw_known_id(self, kind, fallback):
        """Usually return an id of this `kind` from an earlier reply, otherwise `fallback`."""
        is_known = self._ids[kind] and self._rng.random() < 0.8
        return self._rng.choice(self._ids[kind]) if is_known else fallback

    def draw_circuit(self):
        rng = self._rng
        if rng.random() < 0.25:
            source = rng.choice(
                (programs.generate_qasm, programs.generate_qcis, documents.generate_ir)
            )(rng)
            return self._draw_known_id("circuit_id", source) if rng.random() < 0.3 else source
        gates = [
            make_gate("h", [self._wire_count - 1]),
            *(self._draw_gate() for _ in range(rng.randrange(7))),
        ]
        gates += [
            make_gate("ry", self.draw_wires()[:1], make_symbol(name)) for name in self._symbols
        ]
        if rng.random() < 0.2:
            gates += documents.generate_qir(rng, self._wire_count)
        return gates + [
            make_gate("measure", [wire]) for wire in self.draw_wires() if self._has_measurements
        ]

    def draw_circuits(self):
        return [self.draw_circuit() for _ in range(self._rng.randint(2, 3))]

    def _draw_part(self):
        rng = self._rng
        if rng.random() < 0.2:
            return {"state": rng.sample([0.6, [0, 0.8], 0, 0], 4), "inverse": rng.random() < 0.5}
        fields = {
            "wires": rng.sample(range(self._wire_count), self._wire_count),
            "controls": [self._wire_count + index for index in range(rng.randint(1, 3))],
            "inverse": True,
            "repeat": rng.randint(1, 3),
            "start": rng.randint(-2, 1),
            "stop": rng.randint(-1, 3),
            "values": self.draw_values(),
            "global_phase": rng.uniform(-4, 4),
        }
        included = {key: value for key, value in fields.items() if rng.random() < 0.25}
        return {"circuit": self.draw_circuit(), **included}

    def draw_parts(self):
        return [self._draw_part() for _ in range(self._rng.randint(1, 3))]

    def get_circuit_format(self):
        return "auto"

    def draw_ir_json(self):
        return documents.generate_ir(self._rng)

    def draw_hamiltonian(self):
        return documents.generate_hamiltonian(self._rng, self._wire_count)

    def draw_device(self):
        return self._draw_known_id("device_id", documents.generate_device(self._rng))

    def draw_manifest(self):
        return self._draw_known_id("estimate_id", documents.generate_manifest(self._rng))

    def draw_query_id(self):
        return self._draw_known_id("query_id", "123")

    def draw_values(self):
        return {
            name: self._rng.uniform(-4, 4) for name in self._symbols[len(self._swept_symbols) :]
        }

    def draw_grid(self):
        axes = ([0, 0.5, 2], {"start": 0, "stop": 3, "points": self._rng.randint(1, 9)})
        return {name: self._rng.choice(axes) for name in self._swept_symbols}

    def draw_qubit_count(self):
        return self._wire_count + self._rng.choice((0, 0, 0, 1, 3))

    def draw_edges(self):
        return [[wire, self._rng.randrange(wire)] for wire in range(1, self._wire_count)]

    def draw_layout(self):
        return self._rng.sample([*range(self._wire_count), None], self._wire_count)

    def draw_topologies(self):
        return self._rng.sample(_TOPOLOGIES, 2)

    def draw_gate_names(self):
        return [self._draw_gate()["name"]]

    def _draw_output(self):
        rng = self._rng
        bits = ["".join(rng.choices("01", k=self._wire_count))]
        kind, key, value = rng.choice(
            (
                *((kind, "wires", self.draw_wires()) for kind in ("probabilities", "counts")),
                *((kind, "wires", self.draw_wires()) for kind in ("samples", "bloch", "entropy")),
                ("expectation", "terms", self.draw_hamiltonian()),
                ("expectation", "pauli", "Z0 X1"),
                ("amplitudes", "bitstrings", bits),
                ("unitary", "name", _draw_from_schema(rng, {"type": "string"})),
                ("fidelity", "circuit", self.draw_circuit()),
            )
        )
        return {"kind": kind, key: value} if rng.random() < 0.9 else {"kind": kind}

    def draw_outputs(self):
        return [self._draw_output() for _ in range(self._rng.randint(1, 3))]

    def draw_noise(self):
        rng = self._rng
        if rng.random() < 0.2:
            return {"device": self.draw_device()}
        kinds = ("depolarizing_1q", "depolarizing_2q", "amplitude_damping", "phase_damping")
        return {kind: rng.choice((0, 0.1, 1)) for kind in rng.sample((*kinds, "readout"), 2)}

    def draw_options(self):
        choices = {
            "shots": (1, 100),
            "seed": (0, 7),
            "precision": ("complex64", "complex128"),
            "mode": MODES,
            "backend": ("auto", "ketlab", "pytorch"),
            "memory_limit_bytes": (100, 10**9),
            "allow_approximate": (True, False),
            "batch_size": (1, 2),
        }
        rng = self._rng
        return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.2}


# Keyed by tool argument name. An argument in neither table is drawn from its schema.
_DRAW_FUNCTIONS = {
    "circuit": _ArgumentGenerator.draw_circuit,
    "circuit_format": _ArgumentGenerator.get_circuit_format,
    "circuits": _ArgumentGenerator.draw_circuits,
    "device": _ArgumentGenerator.draw_device,
    "edges": _ArgumentGenerator.draw_edges,
    "final_layout": _ArgumentGenerator.draw_layout,
    "gates": _ArgumentGenerator.draw_gate_names,
    "grid": _ArgumentGenerator.draw_grid,
    "hamiltonian": _ArgumentGenerator.draw_hamiltonian,
    "initial_layout": _ArgumentGenerator.draw_layout,
    "ir_json": _ArgumentGenerator.draw_ir_json,
    "manifest": _ArgumentGenerator.draw_manifest,
    "n_qubits": _ArgumentGenerator.draw_qubit_count,
    "noise": _ArgumentGenerator.draw_noise,
    "observable": _ArgumentGenerator.draw_hamiltonian,
    "options": _ArgumentGenerator.draw_options,
    "other": _ArgumentGenerator.draw_circuit,
    "outputs": _ArgumentGenerator.draw_outputs,
    "pairs": _ArgumentGenerator.draw_edges,
    "parts": _ArgumentGenerator.draw_parts,
    "query_id": _ArgumentGenerator.draw_query_id,
    "result_wires": _ArgumentGenerator.draw_wires,
    "topologies": _ArgumentGenerator.draw_topologies,
    "values": _ArgumentGenerator.draw_values,
}
_CHOICES = {
    "topology": (*_TOPOLOGIES, "custom"),
    "strategy": ("restore_after_each_gate", "persistent_layout", "sabre", "sabre_layout", "best"),
    "computer_code": _BACKENDS,
    "identifier": _BACKENDS,
    "version": (2, 3),
    "time": (0.3, "t"),
    "order": (1, 2),
    "allow_hardware": (True,),
    "effort": ("low", "low", "normal"),
}


class ToolFuzzer:
    def __init__(self, run, tools):
        self._run, self._tools, self._ids = run, tools, defaultdict(list)

    @classmethod
    async def from_run(cls, run, pattern=""):
        return cls(
            run, [tool for tool in await run.client.list_tools() if re.search(pattern, tool.name)]
        )

    def _draw_valid_arguments(self, tool):
        rng, schemas = self._run.rng, tool.input_schema["properties"]
        generator, arguments = _ArgumentGenerator(rng, tool.name, self._ids), {}
        for name, schema in schemas.items():
            if name == "precision" and schema["type"] == "string":
                arguments[name] = rng.choice(("complex64", "complex128"))
            elif name in _CHOICES:
                arguments[name] = rng.choice(_CHOICES[name])
            elif name in _DRAW_FUNCTIONS:
                arguments[name] = _DRAW_FUNCTIONS[name](generator)
            else:
                arguments[name] = _draw_from_schema(rng, schema)
        included = [*tool.input_schema.get("required", ())]
        if "template" in arguments:
            included += _TEMPLATE_ARGUMENTS.get(arguments["template"], ("n_qubits",))
        included += [name for name in _COMMON_OPTIONAL_ARGUMENTS if rng.random() < 0.8]
        inclusion_probability = 0.03 if "template" in arguments else 0.2
        return {
            name: value
            for name, value in arguments.items()
            if name in included or rng.random() < inclusion_probability
        }

    def _draw_arguments(self, tool):
        rng, arguments = self._run.rng, self._draw_valid_arguments(tool)
        if (names := list(tool.input_schema["properties"])) and rng.random() < 0.5:
            name = rng.choice([*names, *arguments])
            original = arguments.get(name)
            should_mutate = isinstance(original, str | list | dict) and rng.random() < 0.7
            arguments[name] = (
                mutate_input(rng, original, original)
                if should_mutate
                else rng.choice(EDGE_CASE_VALUES)
            )
        if "wait_seconds" in arguments:  # a long wait is valid, but finds no faults
            arguments["wait_seconds"] = rng.choice((0.01, -1, 1e9, "x"))
        return arguments

    async def check_call(self, name, arguments):
        if (reply := await self._run.call_tool(name, arguments)) is None or reply[
            "status"
        ] == "error":
            return
        self._run.counts[f"accepted by {name}"] += 1
        for kind in ("circuit_id", "device_id", "estimate_id", "query_id"):
            if reply.get(kind):
                self._ids[kind] = [*self._ids[kind][-20:], reply[kind]]
        for entry in reply.get("omitted", ()):
            if entry.get("resource"):
                json.loads((await self._run.client.read_resource(entry["resource"]))[0].text)

    async def run_step(self, tool=None):
        tool = tool or self._run.rng.choice(self._tools)
        arguments = self._draw_arguments(tool)
        await self._run.check_input(
            [tool.name, arguments], lambda: self.check_call(tool.name, arguments), tool.name
        )
