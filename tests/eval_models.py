"""Models for tests: built-in ones, trained for a second or two so that some moves are legal, and external ones."""

import json
import textwrap
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from tinychess.games.generated import generate_games
from tinychess.models.board.settings import BoardSettings
from tinychess.models.building import build_model
from tinychess.models.transformer.settings import TransformerSettings
from tinychess.submission.model_files import write_model_files
from tinychess.tokenizers.vocabulary import Vocabulary

SMALL_SIZES = {"width": 32, "layers": 2, "heads": 2, "feed_forward": 48}
# Each model's settings and tokenizer name.
MODEL_SETTINGS = {
    "board": (BoardSettings(width=16, layers=1, heads=2, feed_forward=16, move_width=32), "piece-square"),
    "square-pair": (TransformerSettings(**SMALL_SIZES, context=100, positions="learned", dropout=0.1), "square-pair"),
    "piece-square": (TransformerSettings(**SMALL_SIZES, context=512, activation="swiglu", norm="rms"), "piece-square"),
    "uci": (TransformerSettings(**SMALL_SIZES, context=48, tied=False), "uci"),
    "piece-uci": (TransformerSettings(**SMALL_SIZES, context=48, share_squares=True), "piece-uci"),
    "san": (TransformerSettings(**SMALL_SIZES, context=256), "san"),
}


def train_briefly(model, tokenizer, notation="arena", steps=150, batch_size=6):
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for step in range(steps):
        games = generate_games(1, step * batch_size, batch_size, split="train", max_plies=6)
        texts = [" ".join([tokenizer.bos_token, *games.spelled(index, notation)]) for index in range(batch_size)]
        input_ids = pad_sequence([torch.tensor(tokenizer(text)["input_ids"]) for text in texts], batch_first=True)
        logits = model(input_ids=input_ids[:, :-1], logits_to_keep=0).logits
        targets = input_ids[:, 1:] % len(tokenizer)
        # The board family masks the tokens of pieces and marks, which it never generates.
        loss_mask = (targets > 0) & (logits.gather(2, targets[..., None])[..., 0] > -1000)
        optimizer.zero_grad()
        cross_entropy(logits[loss_mask], targets[loss_mask]).backward()
        optimizer.step()
    return model.eval()


@cache
def get_trained_model(name):
    """Return a model of MODEL_SETTINGS and its tokenizer. Tests share them, and must not modify them."""
    torch.manual_seed(0)
    settings, tokenizer_name = MODEL_SETTINGS[name]
    vocabulary = Vocabulary(name=tokenizer_name)
    model = build_model(settings, vocabulary)
    tokenizer = vocabulary.get_tokenizer()
    options = {"steps": 60, "batch_size": 3} if name == "board" else {}
    return train_briefly(model, tokenizer, tokenizer.notation, **options), tokenizer


def write_builtin_entry(directory, name="board"):
    write_model_files(*get_trained_model(name), directory)
    (directory / "README.md").write_text("**Submitted by**: [ada](https://huggingface.co/ada)\n")
    return directory


def call_main(monkeypatch, capsys, *arguments):
    """Run the command line in this process, and return its exit status, standard output and standard error."""
    from tinychess.cli import main

    monkeypatch.setattr("sys.argv", ["tinychess", *map(str, arguments)])
    with pytest.raises(SystemExit) as exit_info:
        main()
    return exit_info.value.code or 0, *capsys.readouterr()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


# Idioms of entries written for transformers 4: tied weights declared in a list and tied by a method that version 5
# lacks, a non-persistent buffer, and classes registered on import under a model_type that every entry uses.
MODEL_SOURCE = """
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class ChessConfig(PretrainedConfig):
    model_type = "chess_transformer"


class ChessModel(PreTrainedModel):
    config_class = ChessConfig
    _tied_weights_keys = ["lm_head.weight"]

    def __init__(self, config):
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size, 24)
        self.mix = nn.Linear(3 * 24, 24)
        self.lm_head = nn.Linear(24, config.vocab_size, bias=False)
        angles = torch.arange(config.n_ctx)[:, None] * torch.arange(24)
        self.register_buffer("position_embedding", angles.sin(), persistent=False)
        self.register_buffer("mask", torch.ones(1, 1, 400, 400).tril(), persistent=False)
        {init}
        self.post_init()
        self.tie_weights()

    def get_input_embeddings(self):
        return self.wte

    def get_output_embeddings(self):
        return self.lm_head

    def tie_weights(self):
        self._tie_or_clone_weights(self.lm_head, self.wte)

    def forward(self, input_ids, **kwargs):
        x = self.wte(input_ids) + self.position_embedding[: input_ids.shape[1]]
        logits = self.lm_head(self.mix(torch.cat([x, nn.functional.pad(x, (0, 0, 1, -1)), x.cumsum(1) / 9], 2)).tanh())
        {forward}
        return CausalLMOutput(logits=logits)


AutoConfig.register("chess_transformer", ChessConfig)
AutoModelForCausalLM.register(ChessConfig, ChessModel)
{end}
"""
TOKENIZER_SOURCE = """
import json
import re

from transformers import PreTrainedTokenizer


class MyTokenizer(PreTrainedTokenizer):
    vocab_files_names = dict(vocab_file="vocab.json")

    def __init__(self, vocab_file, **kwargs):
        with open(vocab_file) as file:
            self.ids = json.load(file)
        self.tokens = list(self.ids)
        super().__init__(**dict(bos_token="<s>", eos_token="</s>", unk_token="<?>", pad_token="<_>") | kwargs)

    @property
    def vocab_size(self):
        return len(self.ids)

    def get_vocab(self):
        return dict(self.ids)

    def _tokenize(self, text):
        return [token for word in text.split() for token in {tokenize_expression}]

    def _convert_token_to_id(self, token):
        return self.ids.get(token, 3)

    def _convert_id_to_token(self, index):
        return self.tokens[index]
"""
SQUARES = [file + rank for rank in "12345678" for file in "abcdefgh"]
TOKENS = ["<_>", "<s>", "</s>", "<?>", "\n", *SQUARES, *"QRBN"]
TOKENIZE_EXPRESSION = '[*re.findall("[a-h][1-8]|(?<==).", word), "\\n"]'


def _indent_method_body(code):
    return textwrap.indent(textwrap.dedent(code), " " * 8).strip()


def write_external_tokenizer(directory, tokenize_expression=TOKENIZE_EXPRESSION, tokens=TOKENS):
    """Write a tokenizer that tinychess does not ship, and return it. `tokenize_expression` splits one `word`."""
    directory.mkdir(parents=True, exist_ok=True)
    source = TOKENIZER_SOURCE.format(tokenize_expression=tokenize_expression)
    (directory / "tokenizer.py").write_text(source)
    (directory / "vocab.json").write_text(json.dumps({token: token_id for token_id, token in enumerate(tokens)}))
    config = {"auto_map": {"AutoTokenizer": ["tokenizer.MyTokenizer", None]}, "tokenizer_class": "MyTokenizer"}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    namespace = {}
    exec(source, namespace)
    return namespace["MyTokenizer"](directory / "vocab.json")


class ExternalModel(torch.nn.Module):
    """The function of MODEL_SOURCE in plain torch, so that it does not depend on how transformers loads a model."""

    device = torch.device("cpu")

    def __init__(self, n_ctx=256, vocab_size=len(TOKENS)):  # noqa: B008
        super().__init__()
        self.config = SimpleNamespace(n_ctx=n_ctx)
        self.wte = torch.nn.Embedding(vocab_size, 24)
        self.mix = torch.nn.Linear(3 * 24, 24)

    def forward(self, input_ids, **_):
        angles = np.outer(range(input_ids.shape[1]), range(24))
        x = self.wte(input_ids) + torch.tensor(np.sin(angles), dtype=torch.float)
        hidden = self.mix(torch.cat([x, torch.cat([0 * x[:, :1], x[:, :-1]], 1), x.cumsum(1) / 9], 2))
        return SimpleNamespace(logits=hidden.tanh() @ self.wte.weight.T)


def write_external_entry(directory, *, init="", forward="", end="", seed=0, steps=0):
    """Write an entry with its own code, and return an equivalent model and its tokenizer.

    `init`, `forward` and `end` are source lines for the constructor, for `forward`, and for the end of the module.
    """
    torch.manual_seed(seed)
    tokenizer = write_external_tokenizer(directory)
    model = train_briefly(ExternalModel(), tokenizer, steps=steps)
    source = MODEL_SOURCE.format(
        init=_indent_method_body(init), forward=_indent_method_body(forward), end=textwrap.dedent(end)
    )
    (directory / "model.py").write_text(source)
    auto_map = {"AutoConfig": "model.ChessConfig", "AutoModelForCausalLM": "model.ChessModel"}
    config = {"model_type": "chess_transformer", "auto_map": auto_map, "n_ctx": 256, "vocab_size": len(TOKENS)}
    (directory / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), directory / "model.safetensors", {"format": "pt"})
    (directory / "README.md").write_text("**Submitted by**: [bo](https://huggingface.co/bo)\n")
    return model, tokenizer
