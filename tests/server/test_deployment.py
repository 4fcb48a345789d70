"""The documented deployment behind nginx, from tenant creation to backup restoration."""

import asyncio
import os
import shutil
import ssl
import subprocess
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.client import KETLAB_COMMAND, ROOT, find_free_port
from tests.support.cloud.tenants import (
    ACCOUNT_PATH,
    TenantDeployment,
    connect_tenant,
    make_bearer_header,
)
from tests.support.cloud.upstream import JOB, RESULT, SUBMIT

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")


def create_self_signed_certificate(directory):
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=ketlab test")
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    day = timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    (directory / "certificate.pem").write_bytes(certificate.public_bytes(pem))
    (directory / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return directory / "certificate.pem"


@asynccontextmanager
async def start_nginx(directory, upstream_port, ssl_context):
    port = find_free_port()
    config = (ROOT / "docs" / "nginx.conf").read_text(encoding="utf-8")
    config = config.replace("listen 443", f"listen 127.0.0.1:{port}")
    config = config.replace(":8105", f":{upstream_port}").replace("/etc/ketlab/tls", str(directory))
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temp_paths = "".join(f"{kind}_temp_path {directory}/{kind};" for kind in kinds)
    (directory / "nginx.conf").write_text(
        f"daemon off; pid {directory}/pid; events {{}} http {{ {temp_paths}\n{config}}}"
    )
    command = [NGINX, "-e", f"{directory}/errors", "-c", f"{directory}/nginx.conf"]
    process = await asyncio.create_subprocess_exec(*command)
    try:
        transport = httpx.AsyncHTTPTransport(verify=ssl_context, retries=6)
        async with httpx.AsyncClient(
            base_url=f"https://127.0.0.1:{port}", transport=transport
        ) as http:
            await http.get("/healthz")
            yield f"https://127.0.0.1:{port}", http
    finally:
        process.terminate()
        await process.wait()


def run_client(*arguments, input_lines=()):
    """Run `ketlab client` without a terminal, so its prompts read `input_lines` from stdin."""
    text = "".join(f"{line}\n" for line in input_lines)
    command = [*KETLAB_COMMAND, "client", *map(str, arguments)]
    result = subprocess.run(
        command, input=text, capture_output=True, text=True, start_new_session=True, check=False
    )
    assert not any(line in result.stdout + result.stderr for line in input_lines)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize(
    "address",
    [
        "http://ketlab.test",
        "http://localhost:9",
        "https://127.0.0.300",
        "https://127.0.0.1:9/mcp",
        "https://a@127.0.0.1:9",
    ],
)
def test_client_rejects_invalid_address_before_prompting_for_key(address):
    status, text = run_client("status", "--server", address)
    assert status == 1 and "API key" not in text


@pytest.mark.skipif(NGINX is None, reason="nginx is not installed")
async def test_tenant_lifecycle_through_nginx(tmp_path):
    deployment = TenantDeployment(tmp_path)
    port = find_free_port()
    certificate = create_self_signed_certificate(tmp_path)
    ssl_context = ssl.create_default_context(cafile=certificate)
    backup = tmp_path / "backup"
    tenant, key = deployment.create_tenant()
    async with start_nginx(tmp_path, port, ssl_context) as (url, http):
        server_flags = "--server", url, "--ca-file", certificate
        async with deployment.start_server("--cloud", "sandbox", port=port):
            assert (await http.get("/sandbox/tasks")).status_code == 404
            assert (await http.get("/readyz")).status_code == 200
            assert (await http.get("/metrics")).status_code == 401
            assert "ketlab_" in (await http.get("/metrics", headers=make_bearer_header(key))).text
            assert "not trusted" in run_client("status", "--server", url, input_lines=[key])[1]
            status, text = run_client(
                "configure", *server_flags, input_lines=[key, "my-tianyan-key"]
            )
            assert status == 0 and "configured: true" in text

            progress_times = []

            async def record_progress(*_):
                progress_times.append(time.monotonic())

            for mode in ("auto", "legacy"):
                async with connect_tenant(
                    url, key, verify=ssl_context, mode=mode, progress_handler=record_progress
                ) as tools:
                    progress_times.clear()
                    await tools("train_parameters", "RY Q0 a", hamiltonian="X0", steps=1_000_000)
                    assert (
                        progress_times[-1] - progress_times[0] > 0.2
                    )  # nginx did not buffer the progress
                    query_id = (await tools(SUBMIT, **JOB, request_id="first"))["query_id"]
            async with connect_tenant(url, key, verify=ssl_context) as tools:
                large_circuits = ["X Q0\n" * 3990 + "M Q0"] * 20
                job = {name: value for name, value in JOB.items() if name != "circuit"}
                assert (
                    len(
                        (await tools(f"{SUBMIT}_batch", circuits=large_circuits, **job))[
                            "query_ids"
                        ]
                    )
                    == 20
                )

            old_key = key
            key = deployment.run_admin("rotate-key", "--tenant-id", tenant, "--confirm")["api_key"]
            status, text = run_client("status", *server_flags, input_lines=[old_key])
            assert status == 2 and "HTTP 401" in text

            writer_key = deployment.create_tenant()[1]
            responses = []

            async def put_credentials():
                while True:
                    body = {"sdk_open_id": f"key-{len(responses)}"}
                    responses.append(
                        await http.put(
                            ACCOUNT_PATH, headers=make_bearer_header(writer_key), json=body
                        )
                    )

            writers = [asyncio.create_task(put_credentials()) for _ in range(4)]
            await asyncio.sleep(0.3)
            await asyncio.to_thread(deployment.run_admin, "backup", "--output", backup, "--confirm")
            for writer in writers:
                writer.cancel()
            await asyncio.wait(writers)
            assert {response.status_code for response in responses} == {200}

            assert "configured: false" in run_client("remove", *server_flags, input_lines=[key])[1]
            deployment.run_admin("revoke-key", "--tenant-id", tenant, "--confirm")
            assert (
                await http.get(ACCOUNT_PATH, headers=make_bearer_header(key))
            ).status_code == 401

        assert not list(tmp_path.glob("tenants.sqlite3-*"))  # clean shutdown removes WAL files
        assert deployment.run_admin("verify-backup", "--input", backup)["credentials"] == "2"
        for file in tmp_path.glob("tenants.sqlite3*"):
            file.unlink()
        shutil.copyfile(backup, deployment.database)
        async with (
            deployment.start_server("--cloud", "sandbox", port=port),
            connect_tenant(url, key, verify=ssl_context) as tools,
        ):
            repeat = await tools(SUBMIT, **JOB, request_id="first")
            assert (repeat["query_id"], repeat["repeated"]) == (query_id, True)
            assert (await tools(RESULT, query_id=query_id, wait_seconds=30))["counts"] == {"10": 10}
            assert (
                await http.get(ACCOUNT_PATH, headers=make_bearer_header(old_key))
            ).status_code == 401
