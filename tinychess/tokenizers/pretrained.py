"""The tokenizer of a pretrained language model, which reads games as SAN after a new start token."""

from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from tinychess.utils.hub import call_hub

START_TOKEN = "<|chess|>"


def load_pretrained_tokenizer(source: str | Path) -> PreTrainedTokenizerBase:
    tokenizer = call_hub(
        f"The tokenizer of {source} could not be loaded",
        lambda: AutoTokenizer.from_pretrained(source, trust_remote_code=False),
    )
    tokenizer.add_special_tokens({"bos_token": START_TOKEN, "pad_token": tokenizer.eos_token})
    tokenizer.notation = "san"
    tokenizer.padding_side = "left"
    tokenizer.truncation_side = "left"
    return tokenizer
