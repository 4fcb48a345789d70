import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rustworkx
from matplotlib import rc_context
from matplotlib.colors import to_rgb
from scipy.spatial.distance import pdist
from scipy.stats import binomtest, norm

from ketlab import visualization
from ketlab.circuit.device import Device
from ketlab.circuit.topology import build_topology
from ketlab.formats.device.config import read_device_config
from ketlab.sandbox.backends import build_synthetic_config
from ketlab.visualization import canvas, energies, estimates, outcomes, states
from ketlab.visualization.device import maps
from ketlab.visualization.device.graph_layout import compute_layout
from ketlab.visualization.estimate_data import (
    EstimatePlotData,
    TermValue,
    ValueWithError,
    build_estimate_plot_data,
)
from tests.support.client import SHARED, needs_shared
from tests.support.images import decode_pixels

pytestmark = pytest.mark.filterwarnings("error")  # e.g. a missing glyph or a collapsed layout
PATHOLOGICAL_NAME = "$\\nope{$ 角\x00\n_" + "W" * 500


@pytest.fixture
def figure_renderer(monkeypatch):
    """A function that calls a plot function, validates its PNG and returns the Figure."""
    figures = []

    def record_and_encode(figure):
        figures.append(figure)
        return canvas.encode_png(figure)

    for module in (maps, energies, estimates, outcomes, states):
        monkeypatch.setattr(module, "encode_png", record_and_encode)

    def render_figure(plot_function, *arguments, **options):
        decode_pixels(plot_function(*arguments, **options))
        return figures[-1]

    return render_figure


def get_title_text(figure):
    return " ".join(text.get_text() for text in figure.texts)


def get_tick_labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def get_best_point_marker(axes):
    (point,) = (line.get_xydata()[0] for line in axes.lines if line.get_marker() == "*")
    return point.tolist()


def test_histogram_labels_bitstrings_and_draws_wilson_intervals(figure_renderer):
    figure = figure_renderer(
        visualization.plot_histogram, {"10": 70, "01": 30}, 100, 2, ["c[0]", "c[1]"]
    )
    (axes,) = figure.axes
    assert (
        get_tick_labels(axes.xaxis) == ["00", "01", "10", "11"]
        and "c[0]  c[1]" in axes.get_xlabel()
    )
    assert [bar.get_height() for bar in axes.patches] == [0, 0.3, 0.7, 0]
    confidence_level = 2 * norm.cdf(1) - 1
    expected = [binomtest(k, 100).proportion_ci(confidence_level, "wilson") for k in (0, 30, 70, 0)]
    assert np.array(axes.collections[0].get_segments())[..., 1] == pytest.approx(np.array(expected))


@pytest.mark.parametrize("width", [7, 48, 49, 1000])
def test_histogram_of_long_bitstrings_is_horizontal_and_sorted_by_probability(
    figure_renderer, rng, width
):
    bits = np.unique(rng.integers(2, size=(70, width)), axis=0)[:40]
    probabilities = {"".join(map(str, row)): (k + 1) / 1000 for k, row in enumerate(bits)}
    figure = figure_renderer(
        visualization.plot_histogram, probabilities, None, 99, [f"w{k}" for k in range(width)]
    )
    table, bars = figure.axes
    assert (table.images[0].get_array() == bits[:7:-1]).all()
    assert [bar.get_width() for bar in bars.patches] == list(probabilities.values())[:7:-1]
    assert (get_tick_labels(table.xaxis)[0], get_tick_labels(table.xaxis)[-1]) == (
        "w0",
        f"w{width - 1}",
    )
    assert "the likeliest 32 of 99 outcomes, with 78.4% in all" in get_title_text(figure)


def test_amplitude_and_unitary_plots_show_magnitude_and_sign(figure_renderer):
    figure = figure_renderer(
        visualization.plot_amplitudes, np.array([0, 0.6, -0.8, 0]), None, ["w0", "w1"]
    )
    axes = figure.axes[0]
    assert [bar.get_height() for bar in axes.patches] == [0, 0.6, 0.8, 0]
    positive, negative = (bar.get_facecolor()[:3] for bar in axes.patches[1:3])
    assert np.argmax(positive) == 2 and np.argmax(negative) == 0
    figure = figure_renderer(visualization.plot_unitary, np.array([[0, -1], [1, 0]]))
    cells = figure.axes[0].images[0].get_array()
    assert np.allclose(cells, [[(1, 1, 1), negative], [positive, (1, 1, 1)]])


def test_large_unitary_plot_keeps_isolated_entries(figure_renderer):
    figure = figure_renderer(visualization.plot_unitary, np.roll(np.eye(512), 1, 0))
    cells = figure.axes[0].images[0].get_array()
    assert (cells.min(axis=2) < 1).sum() == 512


@pytest.mark.parametrize(
    "losses, best, maximize, point",
    [([3, 1, 2], 1, False, [1, 1]), ([3, 2], 0.5, False, [2, 0.5]), ([1, 4, 2], 4, True, [1, 4]),
     ([], 7, False, [0, 7])],
)  # fmt: skip
def test_loss_curve_marks_best_point(figure_renderer, losses, best, maximize, point):
    figure = figure_renderer(visualization.plot_loss_curve, losses, best, maximize=maximize)
    assert get_best_point_marker(figure.axes[0]) == point


def test_landscape_sorts_nonuniform_axes_and_omits_single_point_axes(figure_renderer):
    grid = {"a": [3, 0, 0.1], "b": [2], "c": [5, 1]}
    figure = figure_renderer(
        visualization.plot_energy_landscape, grid, [[[1, 2]], [[3, 4]], [[-5, 6]]]
    )
    axes = figure.axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel(), get_best_point_marker(axes)) == (
        "a",
        "c",
        [0.1, 5],
    )
    assert axes.images[0].get_array().tolist() == [[4, 6, 2], [3, -5, 1]]
    assert "lowest −5 at a = 0.1, c = 5 · with b = 2" in get_title_text(figure)
    figure = figure_renderer(visualization.plot_energy_landscape, {"a": [1, 1], "b": [2]}, [3, 3])
    assert get_best_point_marker(figure.axes[0]) == [1, 3]


def test_landscape_slices_pass_through_best_point(figure_renderer, rng):
    values = rng.normal(size=(3, 4, 5))
    values[2, 0, 3] = 9
    grid = {name: range(size) for name, size in zip("abc", values.shape, strict=True)}
    panels = figure_renderer(visualization.plot_energy_landscape, grid, values, maximize=True).axes
    for axes, line in zip(panels, (values[:, 0, 3], values[2, :, 3], values[2, 0]), strict=True):
        assert (axes.lines[0].get_ydata() == line).all() and get_best_point_marker(axes) == [
            line.argmax(),
            9,
        ]


TERMS = [
    TermValue("I", -0.8, ValueWithError(1, 0)),
    TermValue("Z0", 0.2, ValueWithError(-0.9, 0.02)),
    TermValue("X0 X1", -0.1, ValueWithError(0.4, 0.03)),
]


def test_estimate_plot_shows_terms_and_mitigation_steps(figure_renderer):
    def make_result_row(value, error, **options):
        return {"value": value, "standard_error": error, **options}

    result = make_result_row(-1.02, 0.0153, circuit_index=0, mitigation=["readout", "zne"]) | {
        "raw_value": -0.9,
        "raw_standard_error": 0.01,
        "terms": [
            make_result_row(*term.expectation, pauli=term.pauli, coefficient=term.coefficient)
            for term in TERMS
        ],
        "noise_scaling": [
            make_result_row(-0.95, 0.01, fold=1),
            make_result_row(-0.81, None, fold=3),
        ],
    }
    figure = figure_renderer(visualization.plot_expectations, [build_estimate_plot_data(result)])
    terms, totals = figure.axes
    assert get_tick_labels(terms.yaxis) == ["+0.2 × Z0", "−0.1 × X0 X1"]
    assert [bar.get_width() for bar in terms.patches] == [-0.9, 0.4]
    assert totals.lines[0].get_xydata().tolist() == [[0, -1.02], [1, -0.95], [3, -0.81]]
    assert "−1.020 ± 0.015 raw −0.900 ± 0.010" in get_title_text(figure)


def test_estimate_plot_leaves_gap_for_missing_value(figure_renderer):
    plot_data = [
        EstimatePlotData("a", ValueWithError(1, 0.1), TERMS),
        EstimatePlotData("b", None),
        EstimatePlotData("c", ValueWithError(2)),
    ]
    table, _, totals = figure_renderer(visualization.plot_expectations, plot_data).axes
    assert table.images[0].get_array().tolist() == [[-0.9, None, None], [0.4, None, None]]
    assert totals.lines[0].get_xydata().tolist() == [[0, 1], [2, 2]]


@pytest.mark.parametrize(
    "function_name, arguments",
    [
        ("plot_histogram", ({"0110": 1}, 1, 1, [PATHOLOGICAL_NAME] * 4, PATHOLOGICAL_NAME)),
        ("plot_histogram", ({"01101": 1.0}, None, 2**4000, [PATHOLOGICAL_NAME] * 5)),
        ("plot_amplitudes", (np.zeros(1), ["01101"], [PATHOLOGICAL_NAME] * 5, PATHOLOGICAL_NAME)),
        ("plot_bloch_spheres", ([0], [0, 0, 0], PATHOLOGICAL_NAME)),
        ("plot_gauges", ([(PATHOLOGICAL_NAME, 0.5, 1)] * 40, "Entropy")),
        (
            "plot_energy_landscape",
            ({PATHOLOGICAL_NAME: [0, 1], PATHOLOGICAL_NAME + "2": [0, 1]}, np.zeros((2, 2))),
        ),
        (
            "plot_expectations",
            (
                [
                    EstimatePlotData(
                        PATHOLOGICAL_NAME,
                        ValueWithError(0, 0),
                        [TERMS[1]._replace(pauli=PATHOLOGICAL_NAME)],
                    )
                ],
            ),
        ),
        (
            "plot_expectations",
            ([EstimatePlotData(PATHOLOGICAL_NAME, ValueWithError(0, 0), TERMS)] * 2,),
        ),
        (
            "draw_device_map",
            (Device({0: 0.0}, {}, calibration_time=PATHOLOGICAL_NAME, backend=PATHOLOGICAL_NAME),),
        ),
    ],
)
def test_plots_render_pathological_names(function_name, arguments):
    decode_pixels(getattr(visualization, function_name)(*arguments))


def build_staggered_edges(rows, columns):
    return [
        (row * columns + column, (row + 1) * columns + lower_column)
        for row in range(rows - 1)
        for column in range(columns)
        for lower_column in ((column - 1, column) if row % 2 else (column, column + 1))
        if 0 <= lower_column < columns
    ]


def get_edges(graph):
    return sorted({(min(edge), max(edge)) for edge in graph.edge_list()})


def compute_min_distance(positions):
    return pdist(np.column_stack([positions.real, positions.imag])).min()


def assert_is_lattice(edges, tolerance=1e-3):
    positions = compute_layout(max(map(max, edges)) + 1, edges)
    assert max(abs(abs(positions[a] - positions[b]) - 1) for a, b in edges) < tolerance
    assert compute_min_distance(positions) > 1 - tolerance
    return positions


@pytest.mark.parametrize(
    "edges",
    [
        get_edges(rustworkx.generators.grid_graph(3, 17)),
        get_edges(rustworkx.generators.hexagonal_lattice_graph(4, 5)),
        get_edges(rustworkx.generators.heavy_hex_graph(7)),
        get_edges(rustworkx.generators.path_graph(50)),
        get_edges(rustworkx.generators.cycle_graph(9)),
        build_staggered_edges(11, 6),
    ],
    ids=["grid", "hexagons", "heavy-hex", "line", "ring", "staggered"],
)
def test_lattice_layout_is_independent_of_qubit_numbering(rng, edges):
    permutation = rng.permutation(max(map(max, edges)) + 1).tolist()
    assert_is_lattice([(permutation[a], permutation[b]) for a, b in edges], tolerance=0.15)


def test_staggered_lattice_is_laid_out_in_row_major_order():
    rows = assert_is_lattice(build_staggered_edges(36, 14)).reshape(36, 14)
    assert np.allclose(np.diff(rows), 2**0.5) and (np.diff(rows[:, 0].imag) < 0).all()


@needs_shared
def test_real_device_with_disabled_couplers_is_laid_out_as_lattice():
    path = SHARED / "data/tianyan/config_tianyan176_2026-11-05.json"
    device = read_device_config(json.loads(path.read_text(encoding="utf-8")))
    assert_is_lattice([*device.cz_errors, *device.disabled_couplers])


def test_layout_is_deterministic_and_has_no_overlaps(rng):
    generators = rustworkx.generators
    graphs = [
        generators.star_graph(120),
        generators.complete_graph(70),
        generators.full_rary_tree(5, 156),
    ]
    for seed in range(25):
        qubit_count = int(rng.integers(3, 40))
        graphs.append(
            rustworkx.undirected_gnp_random_graph(qubit_count, rng.uniform(0, 0.7) ** 2, seed)
        )
    for graph in graphs:
        positions = compute_layout(len(graph), get_edges(graph))
        assert compute_min_distance(positions) > 0.5
        assert (positions == compute_layout(len(graph), get_edges(graph)[::-1])).all()


def get_marker_positions(figure, color):
    """Return the positions of the circles or crosses of `color`, one list per collection."""
    rgb = list(to_rgb(color))
    return [
        [tuple(point) for point in layer.get_offsets()]
        for layer in figure.axes[0].collections
        if layer.get_zorder() == 1 and layer.get_facecolor()[:1, :3].tolist() == [rgb]
    ]


def test_device_map_marks_disabled_elements_and_selected_qubits(figure_renderer):
    device = read_device_config(build_synthetic_config())
    figure = figure_renderer(
        visualization.draw_device_map, device, [13, None, 7], [(13, 7), (7, 1)]
    )
    crosses, disabled_qubits = get_marker_positions(figure, canvas.RED)
    assert (len(crosses), len(disabled_qubits)) == (len(device.disabled_couplers), 1)
    assert sum(abs(complex(*cross) - complex(*disabled_qubits[0])) < 60 for cross in crosses) == 4
    assert [len(layer) for layer in get_marker_positions(figure, maps.HIGHLIGHT_COLOR)] == [3]
    assert "3 qubits in use 65 of 66 qubits and 105 of 110 couplers work" in get_title_text(figure)
    max_error_percent = 100 * max(device.cz_errors.values())
    assert (
        len(figure.axes) == 4 and f"worst {max_error_percent:.3g}%" in figure.axes[3].get_xlabel()
    )
    uncalibrated = figure_renderer(visualization.draw_device_map, Device.from_edges([(0, 5)]))
    assert len(uncalibrated.axes) == 1  # no color bars


def test_huge_topology_map_is_truncated_with_notice(figure_renderer):
    assert "only 1,200 qubits" in get_title_text(
        figure_renderer(visualization.draw_topology_map, build_topology("ring", 4096))
    )
    assert "1 qubit · 0 couplers" in get_title_text(
        figure_renderer(visualization.draw_topology_map, build_topology("line", 1))
    )


def test_user_usetex_setting_is_ignored():
    with rc_context({"text.usetex": True}):
        decode_pixels(
            visualization.plot_energy_landscape({PATHOLOGICAL_NAME: [0, 1], "b": [0, 1]}, np.eye(2))
        )
        decode_pixels(
            visualization.draw_device_map(read_device_config(build_synthetic_config()), [1])
        )


def test_concurrent_rendering_matches_serial_and_prints_nothing(capfd):
    def render_histogram(k):
        return visualization.plot_histogram({"0": k % 2 + 1, "1": 5}, k % 2 + 6, 2, ["w0"])

    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(render_histogram, range(8)))
            == [render_histogram(0), render_histogram(1)] * 4
        )
    assert capfd.readouterr().out == ""
