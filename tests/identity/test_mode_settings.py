"""Validation of each identity mode's settings at startup."""

import os
import subprocess

import pytest

from ketlab.cli import serve
from ketlab.cli.flags import build_parser
from ketlab.errors import SettingError
from ketlab.settings import load_settings
from tests.support.client import KETLAB_COMMAND
from tests.support.cloud.tenants import TenantDeployment

API_KEY = "s" * 32
DIRECT_SDK_VARIABLES = {
    "TIANYAN_IDENTITY_MODE": "direct_sdk",
    "TIANYAN_DIRECT_SDK_FINGERPRINT_KEY": "f" * 32,
    "TIANYAN_SDK_OPEN_ID": "",
}
INVALID_VALUE = "zq9-value"
KEY_V1_VARIABLE = "TIANYAN_CREDENTIAL_ENCRYPTION_KEY_V1"


@pytest.mark.parametrize(
    ("mode", "variable", "value"),
    [
        ("single_user", "TIANYAN_IDENTITY_MODE", INVALID_VALUE),
        ("single_user", "TIANYAN_MCP_API_KEY", ""),
        ("single_user", "TIANYAN_MCP_API_KEY", INVALID_VALUE),
        ("single_user", "TIANYAN_MCP_PORT", INVALID_VALUE),
        ("single_user", "TIANYAN_MCP_ALLOWED_HOSTS", f"https://{INVALID_VALUE}"),
        ("multi_tenant", "TIANYAN_IDENTITY_MODE", ""),
        ("direct_sdk", "TIANYAN_IDENTITY_MODE", ""),
        ("multi_tenant", "TIANYAN_API_KEY_PEPPER", INVALID_VALUE * 4 + "\udcff"),
        ("single_user", "TIANYAN_MCP_ALLOWED_ORIGINS", f"https://{INVALID_VALUE},*"),
        ("single_user", "TIANYAN_ALLOW_HARDWARE_SUBMISSION", " true"),
        ("single_user", "TIANYAN_HTTP_TIMEOUT_SECONDS", "nan"),
        ("single_user", "KETLAB_TIANYAN_URL", f"https://a:{INVALID_VALUE}"),
        ("single_user", "TIANYAN_SDK_OPEN_ID_FILE", f"/{INVALID_VALUE}"),
        ("single_user", "TIANYAN_MCP_API_KEY_FILE", __file__),
        ("multi_tenant", "TIANYAN_MCP_API_KEY", INVALID_VALUE * 4),
        ("multi_tenant", "TIANYAN_SDK_OPEN_ID", INVALID_VALUE),
        ("multi_tenant", "TIANYAN_MCP_HOST", "localhost"),
        ("multi_tenant", "TIANYAN_DATABASE_PATH", INVALID_VALUE),
        ("multi_tenant", "TIANYAN_DATABASE_PATH", f"{__file__}/{INVALID_VALUE}"),
        ("multi_tenant", "TIANYAN_API_KEY_PEPPER", INVALID_VALUE),
        ("multi_tenant", "TIANYAN_API_KEY_PEPPER", ""),
        ("multi_tenant", "TIANYAN_CREDENTIAL_ENCRYPTION_KEY_VERSION", "2"),
        ("multi_tenant", "TIANYAN_CREDENTIAL_ENCRYPTION_KEY_VERSION", INVALID_VALUE),
        ("multi_tenant", KEY_V1_VARIABLE, INVALID_VALUE),
        ("multi_tenant", KEY_V1_VARIABLE, ""),
        ("multi_tenant", "TIANYAN_CREDENTIAL_ENCRYPTION_KEY_V7", "AAAA"),
        ("direct_sdk", "TIANYAN_SDK_OPEN_ID", INVALID_VALUE),
        ("direct_sdk", "TIANYAN_MCP_HOST", "192.0.2.1"),
        ("direct_sdk", "TIANYAN_DIRECT_SDK_FINGERPRINT_KEY", INVALID_VALUE),
        ("direct_sdk", "TIANYAN_DIRECT_SDK_VERIFY_OPENID", "True"),
        ("direct_sdk", "TIANYAN_DIRECT_SDK_AUTH_ENFORCEMENT", INVALID_VALUE),
        ("direct_sdk", "TIANYAN_DIRECT_SDK_MAX_VERIFY_ATTEMPTS", "21"),
    ],
)
def test_invalid_setting_is_named_without_its_value(monkeypatch, tmp_path, mode, variable, value):
    single_user_variables = {"TIANYAN_IDENTITY_MODE": "single_user", "TIANYAN_MCP_API_KEY": API_KEY}
    variables_by_mode = {
        "single_user": single_user_variables,
        "multi_tenant": TenantDeployment(tmp_path).variables,
        "direct_sdk": DIRECT_SDK_VARIABLES,
    }
    for name, text in (variables_by_mode[mode] | {variable: value}).items():
        monkeypatch.setenv(name, text)
    monkeypatch.setattr(serve, "configure_json_logging", lambda _: None)
    monkeypatch.setattr(
        serve, "start_background_compilation", lambda: pytest.fail("the server started")
    )
    monkeypatch.setattr(serve.sys, "setswitchinterval", lambda _: None)
    with pytest.raises(SettingError) as exc_info:
        serve.run_command(build_parser().parse_args(["--transport", "http"]), load_settings())
    assert variable in str(exc_info.value) and INVALID_VALUE not in str(exc_info.value)


def test_stdio_rejects_multi_caller_mode():
    environment = {**os.environ, **DIRECT_SDK_VARIABLES}
    result = subprocess.run(
        KETLAB_COMMAND, env=environment, input="", capture_output=True, text=True, check=False
    )
    assert result.returncode == 2 and "TIANYAN_IDENTITY_MODE" in result.stderr


def test_secret_is_read_from_file(monkeypatch, tmp_path):
    (tmp_path / "key").write_text(f"\ufeff{API_KEY}\r\n", encoding="utf-8")
    monkeypatch.setenv("TIANYAN_MCP_API_KEY_FILE", str(tmp_path / "key"))
    assert load_settings().api_key.get_secret_value() == API_KEY
