"""Call counts and payload sizes of typical workflows, and the prompts that describe them."""

import re

import pytest

from ketlab.formats.files import AllowedDirectories
from ketlab.server.app import ServerOptions
from tests.support import workflows
from tests.support.circuits import QASM2


@pytest.fixture
async def metered_client(server, tmp_path):
    async with server(
        setup=ServerOptions(AllowedDirectories.from_stdio_options([tmp_path]), sandbox=True)
    ) as tools:
        yield workflows.MeteredToolClient(tools.client)


async def test_hydrogen_workflow_takes_six_calls(metered_client):
    await workflows.run_hydrogen_workflow(metered_client)
    assert metered_client.calls == 6


async def test_qaoa_workflow_takes_two_calls_and_under_6_kb(metered_client, rng):
    await workflows.run_qaoa_workflow(metered_client, rng)
    # A reply counts twice because it is sent as both text and structured content.
    assert metered_client.calls == 2 and metered_client.sent + 2 * metered_client.received < 6000


async def test_sweep_with_plot_takes_one_call(metered_client):
    build_reply = await metered_client(
        "build_circuit", template="qaoa", edges=[[0, 1], [1, 2]], layers=2
    )
    await workflows.run_sweep_workflow(metered_client, build_reply)
    assert metered_client.calls == 2


async def test_file_workflow_sends_under_1_kb(metered_client, tmp_path):
    body = "qreg q[5]; creg c[5];" + "h q; ccx q[0],q[2],q[4]; cx q[3],q[1]; t q;" * 5
    (tmp_path / "job.qasm").write_text(QASM2 + body + "measure q -> c;")
    await workflows.run_file_workflow(metered_client, "job.qasm")
    assert metered_client.sent < 1000


async def test_prompts_reference_existing_tools_and_quote_input(metered_client):
    client = metered_client.client
    tool_names = {tool.name for tool in await client.list_tools()}
    for prompt, arguments in (
        ("run_vqe", {"hamiltonian": "Z0 ``` stop"}),
        ("run_qaoa", {"graph": "``` stop", "layers": "3"}),
        ("run_on_hardware", {"circuit": "``` stop"}),
        ("run_on_hardware", {"circuit": "H Q0", "observable": "``` stop"}),
    ):
        text = (await client.get_prompt(prompt, arguments)).messages[0].content.text
        referenced_names = set(re.findall(r"\w+_tool|\w+_quantum_\w+", text))
        assert referenced_names and referenced_names <= tool_names and "stop\n``````" in text
