"""A batched function whose batches a test can arrange and look at."""

import torch

import oxcart
from support.service import Gate
from support.waiting import eventually, wait_until_queued


class Model:
    """Serves `fn(x)` as "model". `batches` and `contexts` record what it was run on."""

    def __init__(self, server, client, fn, batching):
        self.batches = []
        self.contexts = []
        self.remote = client.remote(server.name).model
        self._server = server
        self._fn = fn
        self._gate = Gate()
        server.define("model", self._run, batch=batching)

    def submit_together(self, *inputs):
        """Submits one call per input, all of which are queued before the worker takes any."""
        self._gate = Gate()
        self.remote.submit(None, plug=torch.zeros(1, 1, 1, 1))
        try:
            eventually(lambda: self._gate.started)
            futures = [self.remote.submit(x) for x in inputs]
            wait_until_queued(self._server, "model", len(inputs))
        finally:
            self._gate.open()
        return futures

    @property
    def stats(self):
        return self._server.stats()["functions"]["model"]

    def _run(self, x, **others):
        if "plug" in others:
            return self._gate.hold()
        self.batches.append(x)
        self.contexts.append(oxcart.context())
        return self._fn(x)
