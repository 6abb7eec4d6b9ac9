"""Hugging Face's inputs and outputs, in calls, batches and topics."""

import math

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.waiting import PATIENCE, results
from torch.utils.data import DataLoader

import oxcart

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "ox", "pulls", "a", "cart"]
TEXTS = ["the ox", "a cart", "the ox pulls a cart"]


@pytest.fixture(scope="module")
def transformers():
    import transformers  # It takes seconds, which collecting the tests should not.

    return transformers


@pytest.fixture(scope="module")
def tokenizer(transformers):
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


@pytest.fixture(scope="module")
def bert(transformers):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=2, **sizes)
    return transformers.BertModel(config).eval().requires_grad_(False)


def test_a_model_is_served_from_its_tokenizers_output_to_its_own(serve_model, tokenizer, bert):
    model = serve_model(lambda x: bert(**x.to("cpu"), output_hidden_states=True), mode="cat")
    calls = [tokenizer(x, return_tensors="pt", padding="max_length", max_length=8) for x in TEXTS]
    for call, reply in zip(calls, results(model.submit_together(*calls)), strict=True):
        expected = bert(**call, output_hidden_states=True)
        assert (type(reply), list(reply)) == (type(expected), list(expected))
        assert reply.attentions is None
        assert reply[0] is reply.last_hidden_state
        torch.testing.assert_close(reply.to_tuple(), expected.to_tuple())
    [batch] = model.batches
    assert (type(batch), batch.input_ids.shape, batch.encodings) == (type(calls[0]), (3, 8), None)


def test_inputs_and_outputs_are_chunked_batched_and_published(server, client, tokenizer, bert):
    inputs = tokenizer(TEXTS, return_tensors="pt", padding=True)
    output = bert(**inputs)
    chunked = oxcart.chunked(lambda x: bert(**x.to("cpu")), 2)(inputs)
    assert type(chunked) is type(output)
    torch.testing.assert_close(chunked.to_tuple(), output.to_tuple())
    assert_same(oxcart.PadCollate()([tokenizer(text) for text in TEXTS]), inputs)

    batcher = oxcart.Batcher(len(TEXTS))
    batcher.cat((inputs, output))
    server.publish("topic", batcher.get())
    assert_same(client.subscribe("server", "topic").wait(timeout=PATIENCE)[1], (inputs, output))


def test_a_tokenizers_lists_are_padded(serve_model, tokenizer):
    model = serve_model(lambda x: x.input_ids.data.sum(1), pad={"x": oxcart.Pad()})
    calls = [tokenizer(text) for text in TEXTS[:2]]
    assert results(model.submit_together(*calls)) == [sum(call.input_ids) for call in calls]


def test_peers_that_allow_pickle_batch_a_tokenizers_output(make_peer, tokenizer):
    async def total(x):
        return x.input_ids.data.sum(1)

    peer = make_peer("peer", allow_pickle=True)
    batch = oxcart.Batching(3, max_wait=math.inf, pad={"x": oxcart.Pad()})
    peer.define("total", total, batch=batch)
    calls = [tokenizer(text) for text in TEXTS]
    futures = [peer.submit("peer", "total", call) for call in calls]
    assert results(futures) == [sum(call.input_ids) for call in calls]


def test_a_tokenizers_lists_are_ambiguous_as_a_result(serve_model, tokenizer):
    model = serve_model(lambda x: tokenizer(list(x)), values="each")
    for future in model.submit_together(*TEXTS):
        with pytest.raises(oxcart.BatchError, match=r"input_ids.*Each"):
            future.result()


def test_a_processors_output_is_batched(serve_model, transformers):
    def features(x):
        items = {"pixel_values": np.full((2, 2), x, np.float32)}
        return transformers.BatchFeature(items, "pt", skip_tensor_conversion=["other"])

    model = serve_model(lambda x: x.to(torch.float64))
    replies = results(model.submit_together(features(1), features(2)))
    assert_same(replies, [features(x).to(torch.float64) for x in (1, 2)])
    assert len(model.batches) == 1


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_batcher_pads_as_the_tokenizer_does(tokenizer, side):
    batcher = oxcart.Batcher(len(TEXTS), pad=oxcart.Pad(side=side))
    for text in TEXTS:
        batcher.stack(tokenizer(text))
    expected = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    assert_same({key: padded.data for key, padded in batcher.get(0).items()}, dict(expected))


def test_a_misspelt_key_of_a_tokenizers_output_is_refused(serve_model, tokenizer):
    model = serve_model(pad={"x.inputs_ids": oxcart.Pad()})
    with pytest.raises(oxcart.BatchError, match=r"'x\.inputs_ids'.* has 'x\.input_ids', "):
        model.remote(tokenizer(TEXTS[0]))


def test_a_loader_collates_as_hugging_faces_collator_does(transformers, tokenizer):
    samples = [tokenizer(text) for text in TEXTS]
    for sample in samples:
        sample.update(labels=sample.input_ids[::-1], time=1800000060.25)
    [batch] = DataLoader(samples, len(TEXTS), collate_fn=oxcart.PadCollate(value={"labels": -100}))
    assert type(batch) is type(samples[0])
    assert batch.pop("time").tolist() == [sample.pop("time") for sample in samples]
    assert_same(
        dict(batch), dict(transformers.DataCollatorForTokenClassification(tokenizer)(samples))
    )


def test_a_model_runs_in_chunks(tokenizer, bert):
    inputs = tokenizer(TEXTS * 2, padding=True, return_tensors="pt")
    result = oxcart.chunked(bert, 3)(**inputs, output_hidden_states=True)
    expected = bert(**inputs, output_hidden_states=True)
    assert type(result) is type(expected)
    torch.testing.assert_close(result.to_tuple(), expected.to_tuple())
