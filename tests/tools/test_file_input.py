"""Circuits passed to tools as `file:` references."""

import json

from tests.support.circuits import QASM2, parse_gates
from tests.support.client import INVALID_INPUT, UNSUPPORTED_FORMAT

BELL = parse_gates("h 0; cx 0 1")
BELL_QASM = QASM2 + "qreg q[2]; h q[0]; cx q[0], q[1];"


async def test_file_access_is_confined_and_errors_omit_file_contents(server, tmp_path):
    allowed = tmp_path / "in"
    disallowed = tmp_path / "out"
    files = {
        allowed / "sub" / "bell.QASM": "\ufeff" + BELL_QASM,
        allowed / ".hidden" / "a.qasm": BELL_QASM,
        allowed / "a.txt": BELL_QASM,
        disallowed / "a.qasm": BELL_QASM,
        allowed / "broken.qasm": BELL_QASM + "\nhh q;",
        allowed / "keys.json": '{"hunter2": "hunter2"}',
        allowed / "list.json": '[{"name": "hunter2"}]',
        allowed / "keys.qasm": "hunter2 = hunter2;",
        allowed / "keys.qcis": "hunter2 Q1",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    (allowed / "wide.qasm").write_text(BELL_QASM, encoding="utf-16")
    (allowed / "link.qasm").symlink_to(disallowed / "a.qasm")
    (allowed / "shy.qasm").symlink_to(allowed / ".hidden" / "a.qasm")
    async with server([allowed]) as tools:
        for name in ("sub/bell.QASM", allowed / "sub" / "bell.QASM", f"//{allowed}/sub/bell.QASM"):
            assert await tools.simulate_value(f"file:{name}") == [0.5, 0, 0, 0.5]
        for name, cause in [
            ("../out/a.qasm", "outside"),
            (disallowed / "none.qasm", "outside"),
            ("link.qasm", "outside"),
            (".hidden/a.qasm", "hidden"),
            ("shy.qasm", "hidden"),
            ("none.qasm", "no file"),
            ("wide.qasm", "UTF-8"),
            ("broken.qasm", "Line 4"),
            ("a\0.qasm", "cannot be read"),
        ]:
            message = await tools.call_expecting_error(
                INVALID_INPUT, "analyze_circuit", f"file:{name}"
            )
            assert cause in message
        await tools.call_expecting_error(UNSUPPORTED_FORMAT, "analyze_circuit", "file:a.txt")
        for name in ("keys.json", "list.json", "keys.qasm", "keys.qcis"):
            message = await tools.call_expecting_error(
                INVALID_INPUT, "analyze_circuit", f"file:{name}"
            )
            assert "hunter2" not in message


async def test_empty_or_commented_file_error_states_cause(server, tmp_path):
    (tmp_path / "empty.qasm").write_text("\n")
    (tmp_path / "noted.json").write_text(f"// a Bell pair\n{json.dumps(BELL)}")
    async with server([tmp_path]) as tools:
        message = await tools.call_expecting_error(
            INVALID_INPUT, "analyze_circuit", "file:empty.qasm"
        )
        assert "is empty" in message
        message = await tools.call_expecting_error(
            INVALID_INPUT, "analyze_circuit", "file:noted.json"
        )
        assert "not valid JSON" in message
