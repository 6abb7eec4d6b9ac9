"""Streams text from distilgpt2. Calls share each step, and join and leave between steps.

Needs `pip install transformers`. The model is downloaded on the first run.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoTokenizer

import oxcart

MODEL = "distilbert/distilgpt2"
MAX_LENGTH = 256  # Of a prompt and its continuation, in tokens.
PROMPTS = [
    "The cart stopped",
    "Rain had swollen the river overnight, so",
    "Two oxen",
    "Nobody in the village owned a map, and the driver",
    "At dawn",
    "A boy ran ahead to look for the bridge, but all that he found was",
    "The price of barley",
    "When they reached the market, the miller",
]

Rows = dict[str, Tensor]


class TextGenerator:
    """Serves `generate(prompt, max_new_tokens)`, a stream of the likeliest next tokens."""

    def __init__(self, max_size: int = 8, device: str = "cpu") -> None:
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).requires_grad_(False)
        config = self.model.config
        self.heads = config.n_head, config.n_embd // config.n_head
        # Each layer's keys and values, by slot and position. A running call has a slot to itself.
        self.cache = torch.zeros(config.n_layer, 2, max_size, MAX_LENGTH, *self.heads).to(device)
        batching = oxcart.Batching(
            max_size,
            pad={"prompt": oxcart.Pad()},
            values="stack",
            device=device,
            isolate_errors=True,  # A bad prompt fails alone.
        )
        self.generate = oxcart.batched(batching)(oxcart.Steps(self._start, self._step))

    def _start(self, prompt: oxcart.Padded, max_new_tokens: Tensor) -> Rows:
        """Fills the cache for the calls that join."""
        tokens, lengths = prompt.data, prompt.mask.sum(1)
        end = lengths + max_new_tokens
        if lengths.min() < 1 or max_new_tokens.min() < 1 or end.max() > MAX_LENGTH:
            raise ValueError(f"a call needs a prompt and new tokens, {MAX_LENGTH} at most in all")
        self._forward(tokens, torch.arange(tokens.shape[1]).to(tokens).expand_as(tokens))
        last = lengths[:, None] - 1
        return {"token": tokens.gather(1, last), "position": last, "end": end}

    def _step(self, state: Rows) -> tuple[Rows, Tensor, Tensor]:
        """Gives each running call one more token."""
        token = self.model.lm_head(self._forward(state["token"], state["position"])).argmax(-1)
        position = state["position"] + 1
        done = (token[:, 0] == self.model.config.eos_token_id) | (
            position[:, 0] + 1 == state["end"]
        )
        return state | {"token": token, "position": position}, token[:, 0], done

    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """GPT-2, for rows that are each at a position of their own. Both are [rows, length]."""
        gpt, slots = self.model.transformer, torch.tensor(oxcart.context().slots).to(tokens)
        seen = int(positions.max()) + 1
        # This also hides what padding, or the slot's last call, has left further on in the cache.
        mask = torch.arange(seen).to(tokens) <= positions[:, None, :, None]
        x = gpt.wte(tokens) + gpt.wpe(positions)
        for block, (keys, values) in zip(gpt.h, self.cache, strict=True):
            q, k, v = block.attn.c_attn(block.ln_1(x)).unflatten(2, (3, *self.heads)).unbind(2)
            keys[slots[:, None], positions], values[slots[:, None], positions] = k, v
            q, k, v = (
                each.transpose(1, 2) for each in (q, keys[slots, :seen], values[slots, :seen])
            )
            attended = scaled_dot_product_attention(q, k, v, mask)
            x = x + block.attn.c_proj(attended.transpose(1, 2).flatten(2))
            x = x + block.mlp(block.ln_2(x))
        hidden: Tensor = gpt.ln_f(x)
        return hidden


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=32, help="the most for each prompt")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts = tokenizer(PROMPTS)["input_ids"]

    with oxcart.Peer("server") as server, oxcart.Peer() as client:
        server.expose(TextGenerator(len(prompts), args.device))
        client.connect(server.listen())

        def complete(prompt: list[int]) -> list[int]:
            return list(map(int, client.stream("server", "generate", prompt, args.tokens)))

        complete(prompts[0])  # Warms up.
        rates = []
        for clients in 1, len(prompts):
            start = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                answers = list(pool.map(complete, prompts))
            rates.append(sum(map(len, answers)) / (time.perf_counter() - start))

    for prompt, answer in zip(prompts, answers, strict=True):
        print(repr(tokenizer.decode(prompt + answer)))
    alone, together = rates
    print(f"one by one: {alone:.0f} tokens/s")
    print(f"{len(prompts)} at once: {together:.0f} tokens/s, {together / alone:.1f} times as many")


if __name__ == "__main__":
    main()
