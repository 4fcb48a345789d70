"""Parsing of a recorded tianyan176 configuration."""

import pytest

from ketlab.formats.device.config import read_device_config
from tests.support.client import SHARED, needs_shared


@needs_shared
def test_recorded_chip_excludes_disabled_qubits_and_couplers():
    chip = read_device_config(
        (SHARED / "data" / "tianyan" / "config_tianyan176_2026-11-05.json").read_text()
    )
    assert len(chip.gate_errors) == 64
    assert len(chip.cz_errors) == 95
    assert len(chip.readout_fidelities) == 64
    assert chip.disabled_qubits == {22, 24}
    assert chip.get_neighbours(0) == [6, 7]
    assert chip.get_neighbours(28) == [34, 35]
    assert chip.get_neighbours(24) == []
    assert chip.cz_errors[0, 6] == pytest.approx(0.0095)
    assert chip.gate_errors[1] == pytest.approx(0.0013)
    assert chip.readout_fidelities[0] == (0.9844, 0.9266)
