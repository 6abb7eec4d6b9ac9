"""LitServe's streaming, with its queue for high throughput. It is reached only by HTTP."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import aiohttp
import litserve
import numpy as np

from bench import functions
from bench.field import streams
from bench.field.roster import Runner
from bench.field.service import free_port, passing_server


# LitServe makes a schema of what `encode_response` is annotated with, and an Iterator has none.
class _Generators(litserve.LitAPI):  # type: ignore[misc]
    def decode_request(self, request: dict[str, int]) -> int:
        return request["first"]

    def predict(self, first: int) -> Iterator[int]:
        yield from functions.count(first)

    def encode_response(self, items: Iterable[int]) -> Any:
        for item in items:
            yield f"{item}\n"


class _Steps(litserve.LitAPI):  # type: ignore[misc]
    def decode_request(self, request: dict[str, int]) -> int:
        return request["first"]

    def predict(self, firsts: list[int]) -> Iterator[list[int]]:
        yield from functions.count_together(np.array(firsts))

    def encode_response(self, steps: Iterable[list[int]]) -> Any:
        for items in steps:
            yield [f"{item}\n" for item in items]


def _serve(workload: str, parent: Connection) -> None:
    if workload == "steps":
        api = _Steps(stream=True, max_batch_size=streams.COUNT, batch_timeout=streams.BATCH_WAIT)
    else:
        api = _Generators(stream=True)
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=True, timeout=False)
    port = free_port()
    parent.send(f"http://127.0.0.1:{port}")
    server.run("127.0.0.1", port, log_level="warning", generate_client_file=False)


async def _connect(url: str) -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(url, raise_for_status=True)
    while True:
        with suppress(aiohttp.ClientError):
            async with session.get("/health"):
                return session
        await asyncio.sleep(0.1)


async def _stream(session: aiohttp.ClientSession, first: int) -> AsyncIterator[int]:
    async with session.post("/predict", json={"first": first}) as response:
        async for line in response.content:
            yield int(line)


def _run(workload: str, budget: float) -> float:
    with passing_server(partial(_serve, workload)) as url, asyncio.Runner() as runner:
        session = runner.run(_connect(url))
        try:
            return streams.seconds_per_item(partial(_stream, session), runner.get_loop(), budget)
        finally:
            runner.run(session.close())


def start() -> Runner:
    return _run
