"""Two loopback test doubles for Tianyan. All their replies are synthetic."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

KEY, TOKEN, QUERY_ID = "my+secret/key=", "tok.42", "2080000000000000003"
SUBMIT, RESULT = "submit_quantum_experiment", "get_quantum_experiment_result"
ESTIMATE, READ_ESTIMATE = "estimate_quantum_expectation", "get_quantum_expectation_result"
JOB = {"computer_code": "tianyan_sw", "circuit": "X Q1\nM Q1\nM Q0", "name": "job", "shots": 10}
CHIP_JOB = {**JOB, "computer_code": "tianyan176", "allow_hardware": True}
PLAN = {**JOB, "circuit": "H Q0", "observable": "X0 + 0.5 Z0 - Y1 + 2", "dry_run": False}
HARDWARE_ON = {"TIANYAN_ALLOW_HARDWARE_SUBMISSION": "true"}


class SandboxController:
    def __init__(self, url):
        self.url, self._initial_task_count = url, 0
        self.set_switches()
        self._initial_task_count = len(self.list_tasks())

    def set_switches(self, **switches):
        httpx.put(f"{self.url}/sandbox/switches", json=switches, trust_env=False).raise_for_status()

    def list_tasks(self):
        """Return the tasks accepted since this controller was created."""
        response = httpx.get(f"{self.url}/sandbox/tasks", trust_env=False)
        return response.json()["data"][self._initial_task_count :]


def make_success_reply(data, code=0):
    return 200, {"code": code, "data": data}


def make_result_reply(*items):
    return make_success_reply({"experimentResultModelList": list(items)})


def make_backend_entry(code, label, status=0, **fields):
    return {"id": str(abs(hash(code))), "code": code, "labels": label, "status": status, **fields}


class MockUpstream(ThreadingHTTPServer):
    """A scriptable HTTP server.

    `replies` maps a path's last segment to (status, body), to a list of those to use in order, or
    to a function of the request body that returns one.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        self.replies = {
            "opnId": make_success_reply({"access_token": TOKEN}),
            "user": make_success_reply(
                [make_backend_entry("tianyan_sw", "3"), make_backend_entry("tianyan176", "1")], 200
            ),
            "submit": make_success_reply({"query_ids": [QUERY_ID]}),
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_requests(self, endpoint):
        return [request for request in self.requests if request["endpoint"] == endpoint]


class _Handler(BaseHTTPRequestHandler):
    def _handle_request(self):
        endpoint = self.path.partition("?")[0].rpartition("/")[2]
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        self.server.requests.append(
            {"endpoint": endpoint, "path": self.path, "headers": self.headers, "body": body}
        )
        response = self.server.replies.get(endpoint, (404, ""))
        if callable(response):
            response = response(body)
        if isinstance(response, list):
            response = (
                response.pop(0) if len(response) > 1 else response[0]
            )  # the last reply repeats
        status, reply = response
        self.send_response(status)
        self.send_header("location", self.path)
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    do_GET = do_POST = _handle_request

    def log_message(self, *_):
        pass
