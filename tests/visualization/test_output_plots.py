import numpy as np
import pytest

from ketlab import visualization
from ketlab.server.app import ServerOptions
from tests.support.circuits import QASM3, parse_gates
from tests.support.images import call_with_images

ASYMMETRIC_CIRCUIT = parse_gates("x 0; ry(1.0471975512) 2")  # 100 with probability 3/4, else 101


@pytest.fixture
def plot_calls(monkeypatch):
    """The name and arguments of each plot function call, in order."""
    plot_calls = []

    def install_spy(name, plot_function):
        def record_call(*arguments):
            plot_calls.append((name, *arguments))
            return plot_function(*arguments)

        monkeypatch.setitem(vars(visualization), f"plot_{name}", record_call)

    for name in ("histogram", "expectations", "amplitudes", "unitary", "bloch_spheres", "gauges"):
        install_spy(name, getattr(visualization, f"plot_{name}"))

    return plot_calls


@pytest.fixture
def image_simulator(tools, plot_calls):
    """A function that simulates with images, returns the plot calls and sets its `reply`."""

    async def simulate_with_images(circuit, *outputs, noise=None, **options):
        arguments = {"circuit": circuit, "outputs": outputs or None, "options": options}
        reply, images = await call_with_images(
            tools, "simulate_circuit", noise=noise, image=True, **arguments
        )
        assert len(images) == len(plot_calls)
        simulate_with_images.reply = reply
        return plot_calls

    return simulate_with_images


@pytest.mark.parametrize("batch_size", [1, 2])
async def test_outcome_histograms_cover_requested_wires(image_simulator, batch_size):
    outputs = [{"kind": kind, "wires": [2, 0]} for kind in ("probabilities", "counts", "samples")]
    probabilities, counts, samples = await image_simulator(
        ASYMMETRIC_CIRCUIT, *outputs, shots=400, batch_size=batch_size
    )
    assert probabilities == (
        "histogram",
        pytest.approx({"01": 0.75, "11": 0.25}),
        None,
        2,
        ["w2", "w0"],
        None,
    )
    assert counts == samples and counts[2] == sum(counts[1].values()) == 400


async def test_measured_program_histogram_uses_classical_bits(image_simulator):
    recorded_calls = await image_simulator(
        QASM3 + "qubit[2] q; bit[2] c; x q[0]; c[1] = measure q[0];"
    )
    assert recorded_calls == [("histogram", {"01": 1024}, 1024, 1, ["c[0]", "c[1]"], None)]


async def test_scalar_outputs_share_images_and_other_outputs_get_one_each(image_simulator):
    recorded_calls = await image_simulator(
        ASYMMETRIC_CIRCUIT,
        {"kind": "expectation", "pauli": "Z0", "name": "first"},
        {"kind": "expectation", "terms": "2 Z0 + 4 Z2"},
        {"kind": "entropy", "wires": [0, 1]},
        {"kind": "expectation", "pauli": "Z1"},
        {"kind": "fidelity", "circuit": parse_gates("x 0")},
        *({"kind": kind} for kind in ("amplitudes", "unitary", "bloch")),
    )
    (_, (total,)), *others, (_, (single_terms,)), (_, gauges, _) = recorded_calls
    assert [name for name, *_ in others] == ["amplitudes", "unitary", "bloch_spheres"]
    assert total.total.value == pytest.approx(0, abs=1e-6)
    assert [(term.pauli, term.expectation.value) for term in single_terms.terms] == [
        ("first: Z0", -1),
        ("Z1", 1),
    ]
    assert [value for _, value, _ in gauges] == pytest.approx([0, 0.75], abs=1e-6)


async def test_images_over_limit_are_omitted_with_warning(image_simulator):
    assert (
        len(await image_simulator(ASYMMETRIC_CIRCUIT, *[{"kind": "bloch", "wires": [0]}] * 8)) == 6
    )
    assert image_simulator.reply["warnings"] == ["Only the first 6 of 8 images are drawn."]


async def test_trajectory_plots_include_standard_errors(image_simulator):
    (
        (_, *_, title),
        (_, (total,)),
        (_, _, vectors, _),
        (_, (single_terms,)),
        (_, (gauge,), _),
    ) = await image_simulator(
        ASYMMETRIC_CIRCUIT,
        {"kind": "probabilities"},
        {"kind": "expectation", "terms": "2 Z0 + 4 Z2"},
        {"kind": "bloch"},
        {"kind": "expectation", "pauli": "X2"},
        {"kind": "fidelity", "circuit": ASYMMETRIC_CIRCUIT},
        noise={"depolarizing_1q": 0.2},
        mode="trajectories",
        shots=200,
    )
    probabilities, z0, z2, bloch, x2, fidelity = image_simulator.reply["outputs"]
    expectation_sum = image_simulator.reply["expectations"][0]
    assert total.total == (expectation_sum["value"], expectation_sum["standard_error"])
    plotted_values = [term.expectation for term in (*total.terms, *single_terms.terms)]
    assert plotted_values == [(row["value"][0], row["standard_error"]) for row in (z0, z2, x2)]
    assert (
        str(probabilities["standard_error"]) in title
        and str(fidelity["standard_error"]) in gauge[0]
    )
    assert vectors == pytest.approx(np.array(bloch["value"]), abs=1e-6)


async def test_cloud_result_plots_use_bit_order_of_counts(server, plot_calls):
    job = {"computer_code": "tianyan_sw", "name": "drawn", "shots": 100}
    read_arguments = {"wait_seconds": 60, "image": True}
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        submission = await tools("submit_quantum_experiment", "X Q3\nM Q3\nM Q1", **job)
        reply, (_,) = await call_with_images(
            tools,
            "get_quantum_experiment_result",
            query_id=submission["query_id"],
            **read_arguments,
        )
        submission = await tools(
            "estimate_quantum_expectation", "RY Q0 1", observable="2 Z0", dry_run=False, **job
        )
        estimated, (_,) = await call_with_images(
            tools,
            "get_quantum_expectation_result",
            manifest=submission["estimate_id"],
            **read_arguments,
        )
    (_, counts, shots, _, bits, title), (_, (estimate,), origin) = plot_calls
    ((outcome, count),), (row,) = counts.items(), estimated["results"]
    assert dict(zip(bits, outcome, strict=True)) == {"Q3": "1", "Q1": "0"} and count == shots == 100
    assert counts == reply["counts"] and "sandbox" in title and "sandbox" in origin
    assert estimate.total == (row["value"], row["standard_error"])


async def test_sandbox_device_map_is_labelled_as_sandbox(server, monkeypatch):
    titles = []
    monkeypatch.setattr(
        "ketlab.visualization.device.maps.add_title", lambda _, title, *rest: titles.append(title)
    )
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        backend = await tools(
            "get_quantum_backend", identifier="tianyan176", include_calibration=True
        )
        await tools("compile_for_device", "H Q0\nM Q0", device=backend["device_id"], image=True)
    assert titles == ["tianyan176 (sandbox): 1 qubit in use"]
