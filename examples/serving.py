"""Serves a model over HTTP from supervised replicas. docs/serving.md explains each part."""

import argparse
import math
import signal
import sys
from typing import Annotated, Any

import prometheus_client
import torch
import uvicorn
from fastapi import Body, FastAPI, Request, Response
from fastapi.responses import JSONResponse

import oxcart
from oxcart.metrics import Collector

FEATURES = 4


def make_net() -> torch.nn.Module:
    layers = torch.nn.Linear(FEATURES, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)
    return torch.nn.Sequential(*layers).eval()


class Model:
    def __init__(self, front_address: str) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The front ends it, once that has drained.
        torch.set_num_threads(1)
        peer = oxcart.current_peer()
        peer.connect(front_address)
        self.net = make_net()
        self.weights = peer.subscribe("front", "weights")
        self.weights.load_into(self.net, timeout=60)
        self.net(torch.zeros(1, FEATURES))  # So that no caller pays for the first run.
        signal.signal(signal.SIGHUP, lambda *_: peer.close(drain=20))

    def version(self) -> int | None:
        return self.weights.load_into(self.net)

    @oxcart.batched(oxcart.Batching(32))
    def predict(self, x: torch.Tensor) -> dict[str, Any]:
        return {"version": self.version(), "scores": self.net(x)}


def publish(front: oxcart.Peer, checkpoint: str | None) -> int:
    net = make_net()
    if checkpoint:
        net.load_state_dict(torch.load(checkpoint, map_location="cpu", weights_only=True))
    return front.publish("weights", net.state_dict())


def make_app(model: oxcart.Remote) -> FastAPI:
    app = FastAPI()

    @app.post("/predict")
    async def predict(
        x: Annotated[list[float], Body(min_length=FEATURES, max_length=FEATURES)],
    ) -> dict[str, Any]:
        result = await model.predict.submit(torch.tensor(x))
        return {"version": result["version"], "scores": result["scores"].tolist()}

    @app.exception_handler(oxcart.Overloaded)
    @app.exception_handler(oxcart.PeerLost)
    async def unavailable(request: Request, error: Exception) -> Response:
        return JSONResponse({"detail": "try again"}, 503, {"Retry-After": "1"})

    @app.exception_handler(oxcart.Timeout)
    async def too_slow(request: Request, error: Exception) -> Response:
        return JSONResponse({"detail": "timed out"}, 504)

    return app


def add_controls(
    app: FastAPI, model: oxcart.Actor, front: oxcart.Peer, checkpoint: str | None
) -> None:
    @app.get("/ready")
    async def ready() -> Response:
        pids = {replica.name: replica.pid for replica in oxcart.processes(model)}
        is_ready = pids.keys() & front.members("model*", timeout=0)
        return JSONResponse(pids, 200 if is_ready else 503)

    @app.post("/reload")
    def reload() -> int:
        return publish(front, checkpoint)

    @app.get("/versions")
    def versions() -> dict[str, int | None]:
        calls = model.version.all()
        answers = {name: call.result() for name, call in calls.items() if not call.exception()}
        return {replica.name: answers.get(replica.name) for replica in oxcart.processes(model)}

    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector(model))

    @app.get("/metrics")
    def metrics() -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def serve(checkpoint: str | None, port: int, replicas: int, timeout: float) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with oxcart.Peer("front") as front:
        address = front.listen()
        print(f"To watch the replicas, run: oxcart top {address} 'model-*'", flush=True)
        publish(front, checkpoint)
        with oxcart.spawn(
            Model,
            args=(address,),
            name="model",
            replicas=replicas,
            restarts=math.inf,
            retries=1,
            max_queued=128,
            timeout=timeout,
        ) as model:
            app = make_app(model)
            add_controls(app, model, front, checkpoint)
            uvicorn.run(app, port=port, access_log=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", help="a saved state dict; without one, weights are random")
    parser.add_argument("--port", type=int, default=8000, help="on 127.0.0.1; 0 takes a free one")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--timeout", type=float, default=2.0, help="seconds for each request")
    serve(**vars(parser.parse_args()))
