"""The examples of sessions and streams."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support.waiting import eventually, wait_until_queued

import oxcart

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLES / "text_generator.py"))


@pytest.fixture(scope="module")
def generator(example):
    return example["TextGenerator"](max_size=3)


def greedy(generator, prompt, count):
    tokens = torch.tensor([prompt])
    output = generator.model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def test_the_recurrent_policy_remembers_until_it_is_reset(capsys):
    runpy.run_path(str(EXAMPLES / "recurrent_policy.py"))
    assert capsys.readouterr().out == "remembers: True\nforgets on reset: True\n"


def test_prompts_that_join_at_different_steps_get_the_tokens_of_generate(
    example, generator, server, remote
):
    prompts = example["AutoTokenizer"].from_pretrained(example["MODEL"])(example["PROMPTS"][:5])
    calls = list(zip(prompts["input_ids"], [9, 3, 5, 4, 3], strict=True))
    joining = {2: calls[1:3], 3: calls[3:4], 7: calls[4:]}  # By the step that they arrive in.
    streams, slots_of_steps = [], []

    def during_a_step(*_):
        slots_of_steps.append(oxcart.context().slots)
        if arrivals := joining.get(len(slots_of_steps)):
            eventually(lambda: streams)
            streams.extend(remote.generate.stream(*call) for call in arrivals)
            wait_until_queued(server, "generate", len(arrivals))

    server.expose(generator)
    with generator.model.lm_head.register_forward_hook(during_a_step):
        streams.append(remote.generate.stream(*calls[0]))
        answers = [list(map(int, stream)) for stream in streams]
    assert answers == [greedy(generator, *call) for call in calls]
    assert [len(slots) for slots in slots_of_steps[:5]] == [1, 1, 3, 3, 3]
    assert {slot for slots in slots_of_steps for slot in slots} == {0, 1, 2}


def test_bad_calls_to_the_text_generator_fail_alone(example, generator, server, remote):
    bad = [([464], 0), ([464], example["MAX_LENGTH"]), ([10**6], 2)]
    server.expose(generator)
    good, *others = (remote.generate.stream(*call) for call in [([464, 6383], 3), *bad])
    for stream, message in zip(others, ["at most", "at most", "out of range"], strict=True):
        with pytest.raises(oxcart.RemoteError, match=message):
            next(stream)
    assert list(map(int, good)) == greedy(generator, [464, 6383], 3)


def test_the_text_generator_reports_its_texts_and_both_rates(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["text_generator.py", "--tokens=1", "--device=cpu"])
    example["main"]()
    *texts, alone, together = capsys.readouterr().out.splitlines()
    for text, prompt in zip(texts, example["PROMPTS"], strict=True):
        assert re.fullmatch(rf".{prompt}.+.", text)
    assert re.fullmatch(r"one by one: \d+ tokens/s", alone)
    assert re.match(r"8 at once: \d+ tokens/s", together)
