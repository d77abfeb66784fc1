"""Packaged models in transformers' `generate` and pipeline, loaded from their shipped code."""

import pytest
import torch
from eval_models import MODEL_SETTINGS, write_builtin_entry
from transformers import GenerationConfig, __version__, pipeline

from tinychess.arena.protocol import extract_move

PROMPTS = ["[BOS] WPe2e4 BPe7e5 WNg1f3", "[BOS]", "[BOS] WPd2d4"]


@pytest.fixture(scope="module", params=MODEL_SETTINGS)
def generator(request, tmp_path_factory):
    directory = write_builtin_entry(tmp_path_factory.mktemp("entry"), request.param)
    # The pipeline of transformers 4 overrides the entry's limit with its own of 256 tokens.
    max_new_tokens = GenerationConfig.from_pretrained(directory).max_new_tokens
    options = {"max_new_tokens": max_new_tokens} if __version__.startswith("4.") else {}
    return pipeline("text-generation", str(directory), trust_remote_code=True, device="cpu", **options)


def decode_greedily(model, tokenizer, prompt):
    prompt_ids = tokenizer(prompt)["input_ids"]
    config = model.generation_config
    output_ids = []
    while len(output_ids) < config.max_new_tokens and not set(output_ids) & set(config.eos_token_id):
        output_ids.append(int(model(input_ids=torch.tensor([prompt_ids + output_ids])).logits[0, -1].argmax()))
    return tokenizer.decode(output_ids, skip_special_tokens=True).strip()


def test_generate_and_pipeline_output_greedy_move_alone_and_batched(generator):
    model = generator.model
    tokenizer = generator.tokenizer
    expected = [decode_greedily(model, tokenizer, prompt) for prompt in PROMPTS]
    assert any(expected)
    assert tokenizer.scheme == "san" or all(map(extract_move, expected))
    for prompts, expected_moves in ((PROMPTS[:1], expected[:1]), (PROMPTS, expected)):
        batch = tokenizer(prompts, return_tensors="pt", padding=True)
        output_ids = model.generate(**batch)[:, batch.input_ids.shape[1] :]
        assert [text.strip() for text in tokenizer.batch_decode(output_ids, skip_special_tokens=True)] == expected_moves
        outputs = generator(prompts, batch_size=len(prompts), do_sample=False, return_full_text=False)
        assert [output[0]["generated_text"].strip() for output in outputs] == expected_moves


def test_pipeline_samples_one_move_by_default(generator):
    torch.manual_seed(0)
    outputs = generator(PROMPTS[0], do_sample=True, temperature=1.0, top_p=0.95, num_return_sequences=12)
    texts = [output["generated_text"].removeprefix(PROMPTS[0]) for output in outputs]
    assert len(set(texts)) > 1
    assert all(len(text.split()) <= 1 for text in texts)


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_padding_does_not_change_logits(generator, padding_side):
    model = generator.model
    tokenizer = generator.tokenizer
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side=padding_side)
    batch_logits = model(**batch, logits_to_keep=0).logits
    for prompt, logits, attention_mask in zip(PROMPTS, batch_logits, batch.attention_mask, strict=True):
        expected = model(**tokenizer(prompt, return_tensors="pt"), logits_to_keep=0).logits[0]
        torch.testing.assert_close(logits[attention_mask.bool()], expected, atol=1e-4, rtol=1e-4)
