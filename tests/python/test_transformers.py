"""Hugging Face's inputs and outputs, through batched calls."""

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.waiting import results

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


def test_a_tokenizers_lists_are_padded(serve_model, tokenizer):
    model = serve_model(lambda x: x.input_ids.data.sum(1), pad={"x": oxcart.Pad()})
    calls = [tokenizer(text) for text in TEXTS[:2]]
    assert results(model.submit_together(*calls)) == [sum(call.input_ids) for call in calls]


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
