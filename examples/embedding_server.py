"""Serves a sentence encoder to many clients, in three ways, and compares them.

Needs `pip install transformers`. The model is downloaded on the first run.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import oxcart

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_BATCH = 16
CLAUSES = [
    "the cart stopped at the ford",
    "rain had swollen the river overnight",
    "two oxen waited patiently in the mud",
    "nobody in the village owned a map",
    "the driver counted his sacks of barley again",
    "a boy ran ahead to look for the bridge",
]


class Encoder:
    def __init__(self, device: str) -> None:
        self.device = device
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModel.from_pretrained(MODEL).to(device).eval()
        self.real = self.positions = 0

        peer = oxcart.current_peer()
        peer.define("unbatched", lambda text: self._embed_texts([text])[0])
        # Texts have no length to the batcher, so these go together in the order of arrival.
        peer.define("batched", self._embed_texts, batch=oxcart.Batching(MAX_BATCH, values="each"))
        ragged = oxcart.Batching(MAX_BATCH, pad={"tokens": oxcart.Pad()}, device=device)
        peer.define("length-grouped", self._embed, batch=ragged)

    def _embed(self, tokens: oxcart.Padded) -> Tensor:
        self.real += int(tokens.lengths.sum())
        self.positions += tokens.mask.numel()
        states = self.model(tokens.data, attention_mask=tokens.mask).last_hidden_state
        return torch.nn.functional.normalize((states * tokens.mask[..., None]).sum(1))

    def _embed_texts(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(list(texts), truncation=True)["input_ids"]
        return self._embed(oxcart.pad(tokens, device=self.device))

    def take_padding_share(self) -> float:
        share, self.real, self.positions = 1 - self.real / self.positions, 0, 0
        return share


def make_sentences(count: int) -> list[str]:
    """Mostly short, with a tail of long ones."""
    rng = random.Random(0)
    lengths = [min(1 + int(rng.expovariate(0.45)), 16) for _ in range(count)]
    return [", and ".join(rng.choices(CLAUSES, k=length)) + "." for length in lengths]


def load(
    function: oxcart.RemoteFunction, requests: list[object], clients: int
) -> tuple[Tensor, float, list[float]]:
    """Returns the answers, the calls a second, and each call's seconds."""

    def ask(request: object) -> tuple[Tensor, float]:
        start = time.perf_counter()
        return function(request), time.perf_counter() - start

    function(requests[0])
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers, seconds = zip(*pool.map(ask, requests), strict=True)
    return torch.stack(answers), len(requests) / (time.perf_counter() - start), list(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=96, help="each waits for its own answer")
    args = parser.parse_args()
    if min(args.sentences, args.clients) < 1:
        parser.error("--sentences and --clients must be at least 1")

    texts = make_sentences(args.sentences)
    tokens = AutoTokenizer.from_pretrained(MODEL)(texts, truncation=True)["input_ids"]
    requests = {"unbatched": texts, "batched": texts, "length-grouped": map(torch.tensor, tokens)}
    with oxcart.spawn(Encoder, args=(args.device,)) as server:
        print(
            f"{'serving':16}{'calls/s':>9}{'p50 ms':>9}{'p99 ms':>9}{'padding':>9}{'max error':>11}"
        )
        expected = None
        for name, inputs in requests.items():
            answers, rate, seconds = load(server[name], list(inputs), args.clients)
            expected = answers if expected is None else expected
            torch.testing.assert_close(answers, expected, atol=1e-4, rtol=0)
            p50, p99 = 1000 * np.percentile(seconds, [50, 99])
            padding, error = server.take_padding_share(), (answers - expected).abs().max()
            print(
                f"{name:16}{rate:9.0f}{p50:9.0f}{p99:9.0f}{padding:9.0%}{error:11.0e}", flush=True
            )


if __name__ == "__main__":
    main()
