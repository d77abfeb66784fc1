"""Untrained models for the tests of `tinychess serve`."""

from dataclasses import replace

import torch
from eval_models import MODEL_SETTINGS

from tinychess.models.building import build_model
from tinychess.tokenizers.vocabulary import Vocabulary

PROMOTION_FEN = "8/P7/8/8/8/2k4p/8/K7 w - - 0 40"
MARKUP = "<img src=x onerror=alert(1)>"
ANNOTATED_PGN = f"""[White "{MARKUP}"]
[Black "Müller"]
[Event "<b>Open</b>"]
[Result "0-1"]

1. f3 {{ [%clk 0:03:00] <script>alert(2)</script> }} e5 2. g4 Qh4# 0-1
"""


def build_full_model():
    """A board model with ratings, set-up positions and a value head. Noise makes its outputs depend on its input."""
    torch.manual_seed(0)
    vocabulary = Vocabulary(name="piece-square", ratings=True, setups=True)
    model = build_model(replace(MODEL_SETTINGS["board"][0], value_head=True), vocabulary)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval(), vocabulary.get_tokenizer()


def build_plain_model(name):
    """A model of MODEL_SETTINGS, which has none of those."""
    torch.manual_seed(0)
    settings, tokenizer_name = MODEL_SETTINGS[name]
    vocabulary = Vocabulary(name=tokenizer_name)
    return build_model(settings, vocabulary).eval(), vocabulary.get_tokenizer()
