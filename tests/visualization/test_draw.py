import re
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from rich.cells import cell_len

from tests.support.circuits import (
    TELEPORT,
    draw_random_gates,
    make_expression,
    make_gate,
    make_symbol,
    parse_gates,
)
from tests.support.client import INVALID_INPUT
from tests.support.images import call_with_images

PATHOLOGICAL_NAMES = ["$\\frac{$", "</text><script>&amp;", "角度\x00\x1b\u202e\uffff", "x" * 5000]


async def draw_text_rows(tools, circuit, **arguments):
    return (await tools("draw_circuit", circuit, **arguments))["diagram"].split("\n")


async def test_text_diagram_draws_controls_on_control_wires(tools):
    assert await draw_text_rows(tools, parse_gates("cx 1 0; ccx 2 0 1; cswap 2 0 1; cy 2 0")) == [
        "0: ──╭X──╭●──╭×──╭Y─┤",
        "1: ──╰●──├X──├×──┼──┤",
        "2: ──────╰●──╰●──╰●─┤",
    ]


async def test_text_diagram_shows_angles_and_marks_crossed_wires(tools):
    gates = [
        *parse_gates("u3(1,2,3) 0; ry(a) 1; rzz(0.5) 0 2"),
        make_gate("p", [1])
        | {
            "parameters": {
                "theta": make_expression("mul", 2, make_expression("add", make_symbol("a"), 1))
            }
        },
    ]
    assert await draw_text_rows(tools, gates, decimals=1) == [
        "0: ──U3(1.0, 2.0, 3.0)──╭RZZ(0.5)───────────────────┤",
        "1: ──RY(a)──────────────┼──────────P(2.0*(a + 1.0))─┤",
        "2: ─────────────────────╰RZZ(0.5)───────────────────┤",
    ]


async def test_measurements_barriers_resets_and_conditions_are_drawn_in_order(tools):
    first, second, third = await draw_text_rows(tools, TELEPORT, line_width=200)
    assert first.index("░") == second.index("░") == third.index("░")
    assert second.index("M→m[1]") < third.index("X if m[1]=1") < third.index("M→out")
    assert first.index("M→m[0]") < min(third.index("Z if m[0]=1"), first.index("|0⟩"))


async def test_idle_wires_are_hidden_by_default(tools):
    assert await draw_text_rows(tools, parse_gates("x 10")) == ["10: ──X─┤"]
    diagram = await draw_text_rows(
        tools, parse_gates("x 1"), show_all_wires=True, show_initial_state=True
    )
    assert diagram == ["0: |0⟩ ────┤", "1: |0⟩ ──X─┤"]


async def test_long_rows_wrap_without_losing_gates(tools, rng):
    gates = draw_random_gates(rng, 4, 120)
    wrapped = await draw_text_rows(tools, gates, line_width=50)
    unwrapped = await draw_text_rows(tools, gates, line_width=10**6)
    assert max(map(len, wrapped)) <= 50
    assert ["".join(row[4:-1] for row in wrapped[k::5]) for k in range(4)] == [
        row[4:-1] for row in unwrapped
    ]


async def test_symbol_name_cannot_break_row_alignment(tools):
    diagram = await draw_text_rows(
        tools,
        [
            make_gate("crx", [0, 1], make_symbol("a\n1: x")),
            make_gate("rx", [0], make_symbol("角度")),
        ],
    )
    assert len(diagram) == 2 and cell_len(diagram[0]) == cell_len(diagram[1])


async def test_delay_label_includes_duration(tools):
    assert await draw_text_rows(tools, "I Q0 60") == ["0: ──I(30ns)─┤"]


async def draw_svg(tools, circuit, **arguments):
    reply = await tools("draw_circuit", circuit, format="svg", **arguments)
    assert reply["format"] == "svg"
    return ElementTree.fromstring(await tools.get_full_field(reply, "diagram"))


def get_text_elements(drawing):
    """Return (text, x, y) for each text element, sorted by x."""
    elements = [
        (element.text, int(element.get("x")), int(element.get("y")))
        for element in drawing.iterfind(".//{*}text")
    ]
    return sorted(elements, key=lambda entry: entry[1])


async def test_svg_draws_controls_and_targets_on_correct_wires(tools):
    drawing = await draw_svg(tools, parse_gates("cx 42 7; ccx 7 42 3"))
    wire_to_y = {int(text): y for text, _, y in get_text_elements(drawing)}
    circles = sorted(
        (int(circle.get("cx")), int(circle.get("r")), int(circle.get("cy")))
        for circle in drawing.iterfind(".//{*}circle")
    )
    wires = [min(wire_to_y, key=lambda wire: abs(wire_to_y[wire] - y)) for *_, y in circles]
    assert wires == [
        42,
        7,
        7,
        42,
        3,
    ]  # within a column, controls sort first by their smaller radius


async def test_svg_labels_bits_and_conditions_in_order(tools):
    label_to_x = {text: x for text, x, _ in get_text_elements(await draw_svg(tools, TELEPORT))}
    assert label_to_x["0.800"] < label_to_x["→m[1]"] < label_to_x["if m[1]=1"] < label_to_x["→out"]
    assert label_to_x["→m[0]"] < min(label_to_x["if m[0]=1"], label_to_x["|0⟩"])


async def test_wrapped_svg_fits_response_without_missing_or_overlapping_gates(tools, rng):
    gates = [
        make_gate("ry", [int(rng.integers(6))], make_symbol(f"theta[{k}]")) for k in range(250)
    ]
    assert "omitted" not in await tools("draw_circuit", gates, format="svg")
    drawing = await draw_svg(tools, gates, line_width=60)
    assert int(drawing.get("width")) <= 60 * 14
    assert {text for text, *_ in get_text_elements(drawing)} >= {f"theta[{k}]" for k in range(250)}
    boxes_by_y = {}
    for box in drawing.iterfind(".//{*}g/{*}rect"):
        boxes_by_y.setdefault(box.get("y"), []).append((int(box.get("x")), int(box.get("width"))))
    for row in map(sorted, boxes_by_y.values()):
        assert all(x + width < next_x for (x, width), (next_x, _) in pairwise(row))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PATHOLOGICAL_NAMES, ids=range(len(PATHOLOGICAL_NAMES)))
async def test_symbol_name_is_escaped_in_svg_and_png(tools, name):
    gates = [make_gate("rx", [0], make_symbol(name))]
    drawing = await draw_svg(tools, gates)
    tags = {element.tag.split("}")[1] for element in drawing.iter()}
    assert tags <= {"svg", "g", "rect", "path", "text"}
    assert any(
        text.startswith(name[:2]) and len(text) < 50 for text, *_ in get_text_elements(drawing)
    )
    reply, (_,) = await call_with_images(tools, "draw_circuit", circuit=gates, image=True)
    assert "warnings" not in reply


async def test_image_is_opt_in_and_does_not_change_response(tools):
    reply, (_,) = await call_with_images(tools, "draw_circuit", circuit=TELEPORT, image=True)
    assert (reply, []) == await call_with_images(tools, "draw_circuit", circuit=TELEPORT)
    assert "'text' or 'svg'" in await tools.call_expecting_error(
        INVALID_INPUT, "draw_circuit", TELEPORT, format="png"
    )


async def test_huge_circuit_drawing_is_truncated_with_warning(tools):
    program = "\n".join(f"CZ Q{k % 4095} Q{k % 4095 + 1}" for k in range(10_000))
    reply, (_,) = await call_with_images(
        tools, "draw_circuit", circuit=program, format="svg", image=True
    )
    pattern = r"The (SVG|image) shows only \d+ of 10,000 instructions, on \d+ of 4,096 wires\."
    assert [re.fullmatch(pattern, warning)[1] for warning in reply["warnings"]] == ["SVG", "image"]


async def test_rendering_failure_keeps_text_diagram(tools, monkeypatch):
    monkeypatch.setattr("ketlab.visualization.circuit.raster.encode_png", lambda figure: 1 / 0)
    reply, images = await call_with_images(
        tools, "draw_circuit", circuit=parse_gates("h 0"), image=True
    )
    assert (reply["diagram"], images) == ("0: ──H─┤", [])
    assert "could not be rendered" in reply["warnings"][0]
