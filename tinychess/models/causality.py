"""Detect a model whose outputs depend on later tokens or on other games of the batch.

Such a model reads its targets during training, so it reaches a low loss and then fails in the arena. The test calls
the model as the trainer does, changes or removes the inputs that an output must not depend on, and compares.
"""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tinychess.errors import ConfigError
from tinychess.games.generated import generate_games
from tinychess.inference.move_decoder import get_notation

# A step is the token ids that give one output: a single token, or a whole move.
Step = tuple[int, ...]
Game = list[Step]
Dependency = Literal["later tokens", "other games"]

_TOKEN_COUNT = 48
# Consecutive lengths end at every offset within a move; the odd ones end inside any fixed-size chunk.
_PREFIX_LENGTHS = (1, 6, 7, 8, 9, 35)
_RELATIVE_TOLERANCE = 1e-4
_MASKED_MAGNITUDE = 1e3

_FIXES = {
    "later tokens": "Mask attention causally, pad convolutions on the left only, and do not pool or normalise "
    "over tokens.",
    "other games": "Mix tokens only through the `attention` argument or restart at each game's first token, and do "
    "not pool or normalise over the batch.",
}


@dataclass(frozen=True)
class Leak:
    method_name: str
    dependency: Dependency

    @property
    def description(self) -> str:
        return f"The model is not causal: the output of {self.method_name} depends on {self.dependency}."

    @property
    def fix(self) -> str:
        return _FIXES[self.dependency]


def concatenate_ids(games: list[Game]) -> Tensor:
    return torch.tensor([token_id for game in games for step in game for token_id in step])


def split_tokens(model: PreTrainedModel, encoded_games: list[list[int]]) -> list[Game]:
    """Make each token a step, and truncate the games to one length that fits the model's context."""
    token_count = min(_TOKEN_COUNT, getattr(model.config, "n_ctx", _TOKEN_COUNT), *map(len, encoded_games))
    return [[(token_id,) for token_id in token_ids[:token_count]] for token_ids in encoded_games]


@dataclass(frozen=True)
class TrainingPath:
    """One way in which the trainer or the arena calls a model. Each family lists its own."""

    method_name: str  # for the error message
    # From a batch to the outputs of each game, (step_count, output_size).
    compute_outputs: Callable[[PreTrainedModel, list[Game]], list[Tensor]]
    # From the token ids of sample games, each beginning with BOS, to the games that `compute_outputs` takes.
    split_steps: Callable[[PreTrainedModel, list[list[int]]], list[Game]] = split_tokens


def _compute_forward_outputs(model: PreTrainedModel, games: list[Game]) -> list[Tensor]:
    input_ids = concatenate_ids(games).view(len(games), -1)
    logits = model(input_ids=input_ids).logits
    if logits.shape[:2] != input_ids.shape:  # only the last token has logits, so it has no later tokens
        return [torch.empty(0, 0) for _ in games]
    return list(logits)


FORWARD_PATH = TrainingPath("`forward`", _compute_forward_outputs)


def _encode_sample_games(tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    games = generate_games(0, 0, 3, split="validation", max_plies=_TOKEN_COUNT)
    notation = get_notation(tokenizer)
    prompts = [" ".join([str(tokenizer.bos_token), *games.spelled(index, notation)]) for index in range(len(games))]
    return [list(tokenizer(prompt, verbose=False)["input_ids"]) for prompt in prompts]


def _substitute_steps(game: Game, start: int, steps: list[Step]) -> Game:
    """Replace each step from index `start` by the next of `steps` with as many tokens, so that no shape changes."""
    substituted = game[:start]
    for step in game[start:]:
        candidates = [candidate for candidate in steps if len(candidate) == len(step)]
        substituted.append(candidates[(candidates.index(step) + 1) % len(candidates)])
    return substituted


def copy_model(model: PreTrainedModel, *, share_parameters: bool) -> PreTrainedModel:
    attributes = [value for module in model.modules() for value in vars(module).values()]
    # deepcopy refuses non-leaf tensors, which `weight_norm` and activation caches store as attributes.
    memo = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
    if share_parameters:
        memo |= {id(parameter): parameter for parameter in model.parameters()}
    return copy.deepcopy(model, memo)


def randomize_parameters(model: PreTrainedModel) -> None:
    """Make every layer affect the output, including one whose initialisation is zero or saturated."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if not parameter.is_floating_point():
            continue
        if parameter.ndim > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5, generator=generator)
        else:  # in the domain of log(x), sqrt(x) and log(1 - x)
            parameter.uniform_(0.25, 0.75, generator=generator)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _has_difference(expected: Tensor, actual: Tensor) -> bool:
    if not expected.numel() or not actual.numel():
        return False
    magnitudes = expected.abs()
    scale = 1 + magnitudes[magnitudes < _MASKED_MAGNITUDE].mean().nan_to_num()
    tolerance = _RELATIVE_TOLERANCE * (scale + magnitudes)
    return bool(((expected - actual).abs() > tolerance).any())


class _Probe:
    """One training path of one model, called each time from the same buffers and the same random state."""

    def __init__(self, model: PreTrainedModel, path: TrainingPath, encoded_games: list[list[int]]) -> None:
        self.model = model
        self.path = path
        self.games = path.split_steps(model, encoded_games)
        self.steps = sorted({step for game in self.games for step in game[1:]})
        self.uses_random_state = False

    def compute_outputs(self, games: list[Game]) -> list[Tensor]:
        with preserve_random_state():
            random_state = torch.get_rng_state()
            outputs = self.path.compute_outputs(copy_model(self.model, share_parameters=True), games)
            # Dropout masks depend on shapes, so such outputs are comparable only between batches of one shape.
            self.uses_random_state |= not torch.equal(random_state, torch.get_rng_state())
        return outputs

    def is_repeatable(self) -> bool:
        return not _has_difference(self.compute_outputs(self.games[:1])[0], self.compute_outputs(self.games[:1])[0])

    def depends_on_later_tokens(self) -> bool:
        game = self.games[0]
        expected = self.compute_outputs([game])[0]
        lengths = [length for length in _PREFIX_LENGTHS if length < len(game)]
        variants = [(length, _substitute_steps(game, length, self.steps)) for length in lengths]
        if not self.uses_random_state:
            variants += [(length, game[:length]) for length in lengths[1::2]]
        return any(
            _has_difference(expected[:end], self.compute_outputs([variant])[0][:end]) for end, variant in variants
        )

    def depends_on_other_games(self) -> bool:
        before, game, after = self.games
        expected = self.compute_outputs(self.games)[1]
        batch = [_substitute_steps(before, 1, self.steps), game, _substitute_steps(after, 1, self.steps)]
        if _has_difference(expected, self.compute_outputs(batch)[1]):
            return True
        return not self.uses_random_state and _has_difference(expected, self.compute_outputs([game])[0])


@torch.no_grad()
def find_leaks(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, training_paths: Sequence[TrainingPath]
) -> Iterator[Leak]:
    """Yield dependencies on later tokens first. `model` and the global random state are not modified."""
    encoded_games = _encode_sample_games(tokenizer)
    original = copy_model(model, share_parameters=False).float().cpu()
    randomized = copy_model(original, share_parameters=False)
    randomize_parameters(randomized)
    variants = [randomized.train(), copy_model(randomized, share_parameters=True).eval(), original.train()]
    probes = [_Probe(variant, path, encoded_games) for path in training_paths for variant in variants]
    probes = [probe for probe in probes if probe.is_repeatable()]
    for probe in probes:
        if probe.depends_on_later_tokens():
            yield Leak(probe.path.method_name, "later tokens")
    for probe in probes:
        if probe.depends_on_other_games():
            yield Leak(probe.path.method_name, "other games")


def require_causal(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, training_paths: Sequence[TrainingPath]
) -> None:
    """Raise ConfigError if an output of `model` depends on later tokens or on other games of the batch."""
    if leak := next(find_leaks(model, tokenizer, training_paths), None):
        raise ConfigError(f"{leak.description} {leak.fix}")
