"""Next-token cross-entropy on padded games."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from tinychess.models.objective import LossOutput, Objective

IGNORED_TARGET = -100


class WindowBatch(NamedTuple):
    input_ids: torch.Tensor  # (games, tokens)
    target_ids: torch.Tensor  # (games, tokens)
    loss_weight: int
    trained_move_count: int
    token_count: int


class WindowObjective(Objective):
    loss_names = ("next_token",)

    def build_batch(self, sample, rng):
        token_ids, game_offsets, _ = self.move_encoder.encode_games(sample.games)
        games = [torch.from_numpy(ids).long() for ids in np.split(token_ids, game_offsets[1:-1])]
        return WindowBatch(
            input_ids=pad_sequence([ids[:-1] for ids in games], batch_first=True),
            target_ids=pad_sequence([ids[1:] for ids in games], batch_first=True, padding_value=IGNORED_TARGET),
            loss_weight=len(token_ids) - len(games),
            trained_move_count=int(sample.games.lengths.sum()),
            token_count=len(token_ids),
        )

    def compute_loss(self, batch):
        loss = functional.cross_entropy(
            self.model(input_ids=batch.input_ids).logits.flatten(0, 1).float(),
            batch.target_ids.flatten(),
            ignore_index=IGNORED_TARGET,
            label_smoothing=self.settings.loss.label_smoothing,
        )
        return LossOutput(loss, loss.detach()[None])
