"""Every name and unit in a chip configuration is either applied or rejected."""

import copy
import json
import random

import pytest
from fastmcp.client.elicitation import ElicitResult

from ketlab.formats.device.config import read_device_config
from ketlab.formats.device.tables import (
    ALL_TABLES,
    CZ_ERROR_TABLE,
    GATE_ERROR_TABLE,
    READOUT_TABLES,
)
from ketlab.sandbox.backends import build_synthetic_config
from tests.support.client import INVALID_INPUT
from tests.support.cloud.upstream import (
    CHIP_JOB,
    ESTIMATE,
    HARDWARE_ON,
    SUBMIT,
    make_backend_entry,
    make_success_reply,
)

INVALID_RESPONSE = "UPSTREAM_INVALID_RESPONSE"
CALIBRATION = {"identifier": "tianyan176", "include_calibration": True}
CHIP_PLAN = CHIP_JOB | {"circuit": "X Q0", "observable": "Z0", "dry_run": False}
CIRCUIT = "RY Q0 0.4\nY2P Q1\nCZ Q0 Q1\nY2P Q1\nM Q0\nM Q1"


def build_table(names, numbers, unit):
    return {"qubit_used": names, "param_list": numbers, "unit": unit}


def build_config(**overrides):
    """Build a 4-qubit line. Tests leave only G0, the coupler with the highest error, enabled."""
    qubits = ["Q0", "Q1", "Q2", "Q3"]
    couplers = {f"G{k}": [f"Q{k + 1}", f"Q{k}"] for k in range(3)}
    readout = {
        "|0> readout fidelity": build_table(qubits[:], [0.99] * 4, ""),
        "|1> readout fidelity": build_table(qubits[:], [0.95] * 4, ""),
    }
    cz_table = build_table(list(couplers), [0.9, 0.2, 0.1], "%")
    return {
        "overview": {"qubits": qubits, "coupler_map": couplers},
        "qubit": {"singleQubit": {"gate error": build_table(qubits[:], [0.1] * 4, "%")}},
        "twoQubitGate": {"czGate": {"gate error": cz_table}},
        "readout": {"readoutArray": readout},
        **overrides,
    }


def get_table(config, spec):
    section, group, name = spec.path
    return config[section][group][name]


def build_config_with_table(spec, **fields):
    config = build_config()
    get_table(config, spec).update(fields)
    return config


@pytest.mark.parametrize(
    "disabled",
    [
        *(
            {"disabledCouplers": disabled_names}
            for disabled_names in (
                "G1,G2",
                "g1,g2",
                "G1 G2",
                "G1\N{FULLWIDTH COMMA}G2",
                "G1\N{IDEOGRAPHIC COMMA}G2",
                " G01;\nG2, ",
                "\N{FULLWIDTH LATIN CAPITAL LETTER G}\N{FULLWIDTH DIGIT ONE},G2",
                ["g1", " G2"],
                ["G1,G2"],
                '["G1", "G2"]',
            )
        ),
        {"disabledQubits": "q2 q3"},
        {"disabledQubits": "Q2\N{FULLWIDTH COMMA}Q3"},
        {"disabled_couplers": "G1", "disabledCouplers": "G2"},
        {"overview": build_config()["overview"] | {"disabled_couplers": "g1 g2"}},
    ],
    ids=ascii,
)
async def test_compiler_avoids_disabled_components_in_any_notation(tools, disabled):
    reply = await tools("compile_for_device", CIRCUIT, device=build_config(**disabled))
    assert sorted(reply["final_layout"]) == [0, 1]


@pytest.mark.parametrize("key", ["disabledQubits", "disabledCouplers"])
@pytest.mark.parametrize(
    "disabled_names",
    ["G1G2", "G1-G2", "Q1-Q2", "1,2", [1], 0, {"G1": True}, "G9", "Q9", "none", "[G1]"],
)
async def test_unknown_disabled_name_is_rejected(tools, key, disabled_names):
    device = build_config(**{key: disabled_names})
    message = await tools.call_expecting_error(
        INVALID_INPUT, "compile_for_device", CIRCUIT, device=device
    )
    assert key in message


@pytest.mark.parametrize("spec", ALL_TABLES, ids=lambda spec: spec.label)
@pytest.mark.parametrize(
    ("unit", "factor"), [("%", 100), (" Percent", 100), ("", 1), ("fraction", 1), ("ppm", 1e6)]
)
async def test_table_unit_is_applied(tools, spec, unit, factor):
    device = build_config(disabledCouplers="G1,G2")
    expected = await tools("compile_for_device", CIRCUIT, device=device)
    table = get_table(device, spec)
    scale = factor / (100 if table["unit"] == "%" else 1)
    table.update(unit=unit, param_list=[number * scale for number in table["param_list"]])
    reply = await tools("compile_for_device", CIRCUIT, device=device)
    assert reply["estimated_success"] == pytest.approx(expected["estimated_success"])
    assert reply["estimated_success"] == pytest.approx(
        0.999 ** reply["pulses"] * 0.991 * 0.97**2, rel=1e-5
    )


@pytest.mark.parametrize(
    ("spec", "fields", "expected_text"),
    [
        *((spec, {"unit": "dB"}, "unknown unit 'dB'") for spec in ALL_TABLES),
        (GATE_ERROR_TABLE, {"unit": ""}, "percentage or a fraction"),
        (CZ_ERROR_TABLE, {"unit": ""}, "percentage or a fraction"),
        (READOUT_TABLES[0], {"unit": "%"}, "no value above 1"),
        (CZ_ERROR_TABLE, {"param_list": [150, 1, 1]}, "from 0 to 100 with unit='%', got 150"),
        (CZ_ERROR_TABLE, {"qubit_used": ["G0", "G1", "g1"]}, "'G1' twice"),
        (CZ_ERROR_TABLE, {"qubit_used": ["G0", "G1", "Q2"]}, "got 'Q2'"),
        (GATE_ERROR_TABLE, {"qubit_used": ["Q1", "Q2", "Q3", "Q4"]}, "['Q4']"),
        (READOUT_TABLES[1], {"qubit_used": [0, 1, 2, 3]}, "got 0"),
    ],
)
async def test_invalid_table_is_rejected(tools, spec, fields, expected_text):
    device = build_config_with_table(spec, **fields)
    message = await tools.call_expecting_error(
        INVALID_INPUT, "compile_for_device", CIRCUIT, device=device
    )
    assert spec.label in message and expected_text in message


@pytest.mark.parametrize("seed", range(5))
def test_name_variants_parse_to_same_device(seed):
    generator = random.Random(seed)
    original = build_synthetic_config()

    def draw_name_variant(name):
        return generator.choice([name, name.lower(), f" {name} ", f"{name[0]}0{name[1:]}"])

    config = copy.deepcopy(original)
    for key in ("disabledQubits", "disabledCouplers"):
        separator = generator.choice([",", " ", ";", "\N{FULLWIDTH COMMA}", "\t"])
        config[key] = separator.join(map(draw_name_variant, config[key].split(",")))
    overview = config["overview"]
    overview["qubits"] = list(map(draw_name_variant, overview["qubits"]))
    overview["coupler_map"] = {
        draw_name_variant(name): list(map(draw_name_variant, endpoints))
        for name, endpoints in overview["coupler_map"].items()
    }
    for spec in ALL_TABLES:
        table = get_table(config, spec)
        table["qubit_used"] = list(map(draw_name_variant, table["qubit_used"]))
    assert read_device_config(json.dumps(config)) == read_device_config(original)


@pytest.mark.parametrize("source", ["configuration", "topology"])
@pytest.mark.parametrize(
    ("disabled_names", "code"),
    [("g1 g2", "INVALID_EXPERIMENT_ARGUMENT"), ("G1+G2", INVALID_RESPONSE)],
)
async def test_submission_never_uses_disabled_coupler(
    mock_upstream, server, source, disabled_names, code
):
    if source == "configuration":
        mock_upstream.replies["tianyan176"] = make_success_reply(
            build_config(disabledCouplers=disabled_names)
        )
    else:
        topology = build_config()["overview"] | {"disabled_couplers": disabled_names}
        mock_upstream.replies["config"] = make_success_reply(topology, 200)
    async with server(**HARDWARE_ON) as tools:
        await tools.call_expecting_error(code, SUBMIT, **CHIP_JOB | {"circuit": "CZ Q1 Q2\nM Q1"})
    assert not mock_upstream.get_requests("submit")


@pytest.mark.parametrize(
    ("disabled_names", "code", "expected_names"),
    [
        ("q3\N{FULLWIDTH COMMA}q1", "INVALID_EXPERIMENT_ARGUMENT", ["Q3", "Q1"]),
        ([1], INVALID_RESPONSE, ["[1]"]),
    ],
)
async def test_backend_list_is_parsed_like_configuration(
    mock_upstream, server, disabled_names, code, expected_names
):
    mock_upstream.replies["user"] = make_success_reply(
        [make_backend_entry("tianyan176", "1", disabledQubits=disabled_names)], 200
    )
    async with server(**HARDWARE_ON) as tools:
        await tools.call_expecting_error(code, SUBMIT, **CHIP_JOB)
        reply = await tools("get_quantum_backend", identifier="tianyan176")
    assert reply["specifications"]["disabled_qubits"] == expected_names
    assert not mock_upstream.get_requests("submit")


async def test_live_calibration_rejects_unknown_unit(mock_upstream, server):
    mock_upstream.replies["tianyan176"] = make_success_reply(
        build_config_with_table(CZ_ERROR_TABLE, unit="dB")
    )
    async with server() as tools:
        message = await tools.call_expecting_error(
            INVALID_RESPONSE, "get_quantum_backend", **CALIBRATION
        )
        assert "'dB'" in message


async def test_live_calibration_warns_of_unknown_disabled_coupler(mock_upstream, server):
    mock_upstream.replies["tianyan176"] = make_success_reply(build_config(disabledCouplers="G1,G9"))
    async with server() as tools:
        reply = await tools("get_quantum_backend", **CALIBRATION)
    assert reply["calibration"]["working_couplers"] == 2 and "'G9'" in reply["warnings"][0]


async def test_invalid_readout_table_blocks_estimate_but_not_experiment(mock_upstream, server):
    mock_upstream.replies["tianyan176"] = make_success_reply(
        build_config_with_table(READOUT_TABLES[1], unit="dB")
    )
    async with server(**HARDWARE_ON) as tools:
        message = await tools.call_expecting_error(INVALID_RESPONSE, ESTIMATE, **CHIP_PLAN)
        assert "'dB'" in message
        assert not mock_upstream.get_requests("submit")
        assert "'dB'" in (await tools(SUBMIT, **CHIP_JOB))["warnings"][0]


async def test_confirmation_prompt_reports_missing_fidelities(mock_upstream, server):
    mock_upstream.replies["tianyan176"] = 200, {"code": 1, "msg": "no permission"}
    mock_upstream.replies["config"] = make_success_reply(build_config()["overview"], 200)
    prompts = []

    async def reject_confirmation(message, *_):
        prompts.append(message)
        return ElicitResult(action="decline")

    async with server(client={"elicitation_handler": reject_confirmation}, **HARDWARE_ON) as tools:
        await tools.call_expecting_error("HARDWARE_CONFIRMATION_REQUIRED", ESTIMATE, **CHIP_PLAN)
    assert "no standard_error" in prompts[0] and not mock_upstream.get_requests("submit")
