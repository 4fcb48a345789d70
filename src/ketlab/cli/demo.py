"""`ketlab demo`: estimate the ground-state energy of hydrogen through a real MCP client."""

import os
import sys
from argparse import Namespace
from tempfile import TemporaryDirectory
from typing import Any

import anyio
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from rich.console import Console

from ketlab.cli.progress import call_with_progress
from ketlab.errors import UsageError
from ketlab.settings import Settings

# H2 at 0.74 Å in the STO-3G basis, by Jordan-Wigner, nuclear repulsion included. In hartree.
HYDROGEN = (
    "-0.098156263 + 0.171282493 Z0 + 0.171282493 Z1 - 0.2230402 Z2 - 0.2230402 Z3"
    " + 0.168648521 Z0 Z1 + 0.120576519 Z0 Z2 + 0.165890998 Z0 Z3 + 0.165890998 Z1 Z2"
    " + 0.120576519 Z1 Z3 + 0.174373836 Z2 Z3 + 0.045314479 Y0 X1 X2 Y3"
    " - 0.045314479 Y0 Y1 X2 X3 - 0.045314479 X0 X1 Y2 Y3 + 0.045314479 X0 Y1 Y2 X3"
)
_BACKEND_CODE = "tianyan176"


class _HydrogenDemo:
    """Runs the demo's four steps, and prints each tool call and its main results."""

    def __init__(self, client: Client[Any], console: Console) -> None:
        self._client = client
        self._print = console.print

    async def _call_tool(self, tool_name: str, **arguments: Any) -> dict[str, Any]:
        self._print(f"   {tool_name}", style="dim")
        reply = await call_with_progress(self._client, tool_name, arguments)
        if reply["status"] == "error":
            raise UsageError(f"{tool_name} failed: {reply['error']['message']}")
        return reply

    async def _solve_exact_energy(self) -> float:
        self._print("\n1. The hydrogen molecule: 4 qubits, 15 Pauli terms", style="bold")
        solution = await self._call_tool("solve_hamiltonian_tool", hamiltonian=HYDROGEN)
        ground_energy = float(solution["energies"][0])
        self._print(f"   exact energy    {ground_energy:.6f} Ha")
        return ground_energy

    async def _train_ansatz(self) -> str:
        """Return the circuit_id of the trained ansatz."""
        self._print("\n2. Build a UCCSD ansatz and train it", style="bold")
        ansatz = await self._call_tool(
            "build_circuit_tool", template="uccsd", n_qubits=4, n_electrons=2
        )
        training = await self._call_tool(
            "train_parameters_tool",
            circuit=ansatz["circuit_id"],
            hamiltonian=HYDROGEN,
            optimizer="lbfgs",
        )
        self._print(f"   Hartree-Fock    {training['initial_loss']:.6f} Ha")
        self._print(f"   trained energy  {training['best_loss']:.6f} Ha")
        return str(training["circuit_id"])

    async def _compile_circuit(self, circuit_id: str) -> str:
        """Compile and draw the circuit, and return the device_id of the target device."""
        self._print("\n3. Compile it for the sandbox's chip, which needs no key", style="bold")
        backend = await self._call_tool(
            "get_quantum_backend", identifier=_BACKEND_CODE, include_calibration=True
        )
        compilation = await self._call_tool(
            "compile_for_device_tool",
            circuit=circuit_id,
            device=backend["device_id"],
            observable=HYDROGEN,
        )
        drawing = await self._call_tool(
            "draw_circuit_tool", circuit=compilation["circuit_id"], decimals=2
        )
        self._print(drawing["diagram"])
        self._print(
            f"   qubits {compilation['final_layout']}, {compilation['two_qubit_gates']} CZ, "
            f"{compilation['pulses']} pulses; "
            f"estimated success {compilation['estimated_success']:.0%}; "
            f"verified {compilation['verification']['verdict']}"
        )
        return str(backend["device_id"])

    async def _estimate_energy(self, circuit_id: str, device_id: str, exact_energy: float) -> None:
        self._print("\n4. Measure the energy on that noisy, emulated chip", style="bold")
        submission = await self._call_tool(
            "estimate_quantum_expectation",
            computer_code=_BACKEND_CODE,
            circuit=circuit_id,
            observable=HYDROGEN,
            device=device_id,
            shots=1000,
            zne=True,
            name="hydrogen",
            allow_hardware=True,
            dry_run=False,
        )
        self._print(f"   {submission['job_count']} jobs, {submission['total_shots']:,} shots")
        reply = await self._call_tool(
            "get_quantum_expectation_result", manifest=submission["estimate_id"], wait_seconds=60
        )
        (estimate,) = reply["results"]
        raw_energy = f"{estimate['raw_value']:.3f} ± {estimate['raw_standard_error']:.3f}"
        mitigated_energy = f"{estimate['value']:.3f} ± {estimate['standard_error']:.3f}"
        methods = " and ".join(estimate["mitigation"])
        self._print(f"   raw             {raw_energy} Ha")
        self._print(f"   mitigated       {mitigated_energy} Ha ({methods})", style="bold")
        self._print(f"   exact           {exact_energy:.3f} Ha")

    async def run_steps(self) -> None:
        tools = await self._client.list_tools()
        self._print(f"Connected to Ketlab over stdio: {len(tools)} tools.")
        exact_energy = await self._solve_exact_energy()
        circuit_id = await self._train_ansatz()
        device_id = await self._compile_circuit(circuit_id)
        await self._estimate_energy(circuit_id, device_id, exact_energy)


async def _run_demo(state_directory: str) -> None:
    environment = {**os.environ, Settings.get_variable_name("state_dir"): state_directory}
    server_arguments = ["-m", "ketlab", "--cloud", "sandbox"]
    transport = StdioTransport(sys.executable, server_arguments, environment, keep_alive=False)
    console = Console(markup=False, highlight=False, soft_wrap=True)
    async with Client(transport) as client:
        await _HydrogenDemo(client, console).run_steps()


def run_command(args: Namespace, settings: Settings) -> int:
    """Run the demo against a sandbox server in a subprocess, and return the exit status."""
    # A temporary state directory keeps the demo's submissions out of the user's journal.
    with TemporaryDirectory(ignore_cleanup_errors=True) as state_directory:
        anyio.run(_run_demo, state_directory)
    return 0
