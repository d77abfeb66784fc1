"""An MLP that predicts the next token from the last `window` tokens."""

import torch
from torch import nn
from torch.nn import functional
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class WindowConfig(PretrainedConfig):
    model_type = "tinychess-window"

    def __init__(self, vocab_size=73, n_ctx=1024, width=16, layers=1, feed_forward=32, window=4, **kwargs):
        self.vocab_size = vocab_size
        self.n_ctx = n_ctx
        self.width = width
        self.layers = layers
        self.feed_forward = feed_forward
        self.window = window
        super().__init__(**{"num_hidden_layers": layers, "use_cache": False, "tie_word_embeddings": False} | kwargs)


class WindowModel(PreTrainedModel, GenerationMixin):
    config_class = WindowConfig

    def __init__(self, config):
        super().__init__(config)
        width = config.width
        self.embedding = nn.Embedding(config.vocab_size, width)
        self.mixer = nn.Linear(config.window * width, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, config.feed_forward), nn.ReLU(), nn.Linear(config.feed_forward, width))
            for _ in range(config.layers)
        )
        self.head = nn.Linear(width, config.vocab_size)
        self.post_init()

    def _init_weights(self, module):
        """torch's default initialisation is used."""

    def forward(self, input_ids, attention_mask=None, **kwargs):
        x = self.embedding(input_ids)
        if attention_mask is not None:
            x = x * attention_mask[..., None]
        token_count = input_ids.shape[1]
        padded = functional.pad(x, (0, 0, self.config.window - 1, 0))
        x = self.mixer(torch.cat([padded[:, start : start + token_count] for start in range(self.config.window)], -1))
        for block in self.blocks:
            x = x + block(x)
        return CausalLMOutput(logits=self.head(x))

    def prepare_inputs_for_generation(self, input_ids, attention_mask=None, **kwargs):
        return {"input_ids": input_ids, "attention_mask": attention_mask}
