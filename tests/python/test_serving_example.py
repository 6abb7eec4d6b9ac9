"""The service of docs/serving.md, as its operator meets it."""

import http.client
import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch
import uvicorn
from support.waiting import PATIENCE, eventually, in_background, results

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/serving.py"
PAGE = (ROOT / "docs/serving.md").read_text()
X = [1.0, 2.0, 3.0, 4.0]

example = runpy.run_path(str(EXAMPLE))


def request(port, method, path, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=4 * PATIENCE)) as connection:
        connection.request(method, path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.load(response) if is_json else response.read().decode()


class Service:
    def __init__(self, folder, cleanup):
        self.checkpoint, self.scores = folder / "weights.pt", {}
        self.save(1)
        options = f"--checkpoint={self.checkpoint}", "--port=0", f"--timeout={4 * PATIENCE}"
        log = folder / "log"
        with log.open("w") as output:
            self.process = subprocess.Popen([sys.executable, EXAMPLE, *options], stderr=output)
        cleanup.callback(self.process.wait)
        cleanup.callback(self.process.kill)
        while not (found := re.search(r"running on http://127.0.0.1:(\d+) ", log.read_text())):
            with pytest.raises(subprocess.TimeoutExpired):  # It must not have ended.
                self.process.wait(0.02)
        self.port = int(found[1])

    def save(self, version):
        net = example["make_net"]()
        torch.save(net.state_dict(), self.checkpoint)
        self.scores[version] = net(torch.tensor(X)).tolist()

    def get(self, path):
        return request(self.port, "GET", path)[1]

    def predict(self):
        """Returns the version, which must be the one that made the scores."""
        status, answer = request(self.port, "POST", "/predict", X)
        assert status == 200
        assert answer["scores"] == pytest.approx(self.scores[answer["version"]], abs=1e-5)
        return answer["version"]

    @contextmanager
    def under_load(self):
        def load():
            while not stop.wait(0.005):
                self.predict()

        stop = threading.Event()
        callers = [in_background(load) for _ in range(3)]
        try:
            yield
        finally:
            stop.set()
        results(callers)


def test_no_request_fails_through_new_weights_a_kill_and_a_drain(tmp_path, cleanup):
    service = Service(tmp_path, cleanup)
    first = service.get("/ready")
    assert service.predict() == 1
    assert request(service.port, "POST", "/predict", X[1:])[0] == 422

    with service.under_load():
        service.checkpoint.write_text("half of a file")
        assert request(service.port, "POST", "/reload")[0] == 500
        service.save(2)
        assert request(service.port, "POST", "/reload") == (200, 2)
        eventually(lambda: service.get("/versions") == {"model-0": 2, "model-1": 2})

        os.kill(first["model-0"], signal.SIGKILL)
        os.kill(first["model-1"], signal.SIGHUP)
        eventually(lambda: len({*service.get("/ready").values()} - {*first.values()}) == 2)
        eventually(lambda: service.get("/versions") == {"model-0": 2, "model-1": 2})

    assert service.predict() == 2
    metrics = service.get("/metrics")
    assert 'oxcart_members{glob="model-*"} 2.0' in metrics
    for name in re.findall(r"\boxcart_\w+", PAGE):
        assert f"\n{name}{{" in metrics

    replicas = service.get("/ready").values()
    try:
        for pid in replicas:
            os.kill(pid, signal.SIGSTOP)
        eventually(lambda: request(service.port, "GET", "/ready")[0] == 503)
    finally:
        for pid in replicas:
            os.kill(pid, signal.SIGCONT)
    eventually(lambda: request(service.port, "GET", "/ready")[0] == 200)

    for pid in replicas:  # As systemd does it.
        os.kill(pid, signal.SIGTERM)
    assert service.predict() == 2 and list(service.get("/ready").values()) == list(replicas)
    service.process.terminate()
    assert service.process.wait(PATIENCE) == 0
    eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in replicas))


@pytest.fixture
def front(cleanup):
    """Serves the example's HTTP front for any remote, and returns what posts a request to it."""

    def serve(remote):
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        web = uvicorn.Server(uvicorn.Config(example["make_app"](remote), log_config=None))
        port = listener.getsockname()[1]
        cleanup.callback(in_background(web.run, [listener]).result, PATIENCE)
        cleanup.callback(setattr, web, "should_exit", True)
        return lambda: request(port, "POST", "/predict", X)[0]

    return serve


def test_a_refusal_is_a_503_and_a_timeout_a_504(server, client, remote, gate, front):
    assert front(client.remote("nobody", timeout=0.01))() == 504
    server.define("predict", gate.hold, max_queued=0)
    remote.predict.submit()
    eventually(lambda: gate.started)
    assert front(remote)() == 503


def test_the_guide_quotes_the_example():
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    assert blocks and all(block in EXAMPLE.read_text() for block in blocks)
