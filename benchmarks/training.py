"""The speed of training and of generating games, each beside its peer."""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle, pairwise, product
from pathlib import Path
from typing import NamedTuple

import chess
import numpy as np
import torch
from common import MINIMAL_VALIDATION, Row, Settings, limit_cores, time_call
from transformers import GPT2Config, GPT2LMHeadModel

from tinychess.api.train import build_recipe, train
from tinychess.artifacts.recipe import Recipe
from tinychess.games.generated import generate_games
from tinychess.games.sources import open_games
from tinychess.tokenizers.move_encoder import get_move_encoder
from tinychess.training.devices import select_device

COLUMNS = ("work", "tinychess", "peer", "ratio")
DEVICE = select_device()
# The first 20,000 games with no filter, so that every preset and its peer read the same kind of game.
UNFILTERED = {"data.filters.min_rating": 0, "data.filters.min_duration_seconds": 0, "data.filters.first_games": 20_000}
_SMALL_BOARD = {"model.width": 32, "model.layers": 3, "model.feed_forward": 64, "model.move_width": 128}
_PREPARED_STEP_COUNT = 40
_GENERATED_PLIES = 200
_MATRIX_SIZE = 2048
_LARGE_PARAMETER_COUNT = 10_000_000


class Throughput(NamedTuple):
    moves_per_second: float
    tokens_per_second: float


class PaddedBatch(NamedTuple):
    token_ids: torch.Tensor
    move_count: int


def measure_training(
    preset: str, data: str | None, seconds: float, settings: Settings, *, device: str = "auto", compile: bool = False
) -> Throughput:
    """Time `train`, including its batch building, after a two-step run that warms it up."""
    options = {"data": data, "settings": {**MINIMAL_VALIDATION, **settings}, "device": device, "compile": compile}
    with tempfile.TemporaryDirectory() as directory:
        train(preset, out=Path(directory) / "warm-up", steps=2, **options)
        result = train(preset, out=Path(directory) / "run", time=seconds, **options)
    return Throughput(result["moves_per_second"], result["tokens"] / result["step_seconds"])


def prepare_padded_steps(recipe: Recipe, data: str, bucket_count: int) -> list[list[PaddedBatch]]:
    """Return each step's micro-batches, tokenized and padded before the timer starts."""
    store = open_games([data], recipe.data.filters).split("train")
    encoder = get_move_encoder(recipe.tokenizer.get_tokenizer())
    rng = np.random.default_rng(0)
    steps = []
    for _ in range(_PREPARED_STEP_COUNT):
        games = store.take(rng.integers(len(store), size=recipe.batch.games), recipe.data.max_plies)
        token_ids, offsets, _ = encoder.encode_games(games)
        rows = [torch.from_numpy(token_ids[start:end][: recipe.model.context]) for start, end in pairwise(offsets)]
        batches = []
        for game_indices in np.array_split(np.argsort(games.lengths), bucket_count):
            padded_ids = torch.nn.utils.rnn.pad_sequence([rows[index] for index in game_indices], batch_first=True)
            batches.append(PaddedBatch(padded_ids.to(DEVICE), int(games.lengths[game_indices].sum())))
        steps.append(batches)
    return steps


def build_gpt2(recipe: Recipe, attention: str) -> GPT2LMHeadModel:
    settings = recipe.model
    config = GPT2Config(
        vocab_size=recipe.tokenizer.size,
        n_positions=settings.context,
        n_embd=settings.width,
        n_layer=settings.layers,
        n_head=settings.heads,
        n_inner=settings.feed_forward * 3 // 2 if settings.activation == "swiglu" else settings.feed_forward,
        activation_function="gelu_pytorch_tanh",
        tie_word_embeddings=settings.tied,
        attn_implementation=attention,
        use_cache=False,
        bos_token_id=1,
        eos_token_id=2,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), settings.dropout),
    )
    return GPT2LMHeadModel(config).to(DEVICE).train()


def _measure_bare_loop(model: GPT2LMHeadModel, steps: list[list[PaddedBatch]], use_bf16: bool, seconds: float) -> float:
    """Return the moves a second of a plain AdamW loop, after one warm-up step."""
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)

    def run_step(batches: list[PaddedBatch]) -> int:
        for token_ids, _ in batches:
            with torch.autocast(DEVICE.type, torch.bfloat16, use_bf16):
                model(input_ids=token_ids, labels=token_ids.masked_fill(token_ids == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return sum(batch.move_count for batch in batches)

    step_iterator = cycle(steps)
    return _measure_rate(lambda: run_step(next(step_iterator)), seconds)


def _measure_rate(process_items: Callable[[], int], seconds: float) -> float:
    """Return the items a second of repeated calls, after one warm-up call. Each call returns its item count."""
    process_items()
    item_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < seconds:
        item_count += process_items()
    return item_count / (time.perf_counter() - start_time)


def _measure_peak_flops() -> float:
    """Return the best FLOP/s of a large square matrix product, in fp32 or bf16."""
    durations = []
    for dtype in (torch.float32, torch.bfloat16):
        matrix = torch.randn(_MATRIX_SIZE, _MATRIX_SIZE, dtype=dtype, device=DEVICE)
        durations += [time_call(lambda x: (x @ x)[0, 0].item(), matrix)[1] for _ in range(4)]
    return 2 * _MATRIX_SIZE**3 / min(durations)


def compare_with_gpt2(
    preset: str, data: str, seconds: float, settings: Settings, bucket_count: int = 1, compile: bool = False
) -> Row:
    settings = {**settings, **UNFILTERED}
    recipe = build_recipe(preset, settings, {})
    throughput = measure_training(preset, data, seconds, settings, compile=compile)
    steps = prepare_padded_steps(recipe, data, bucket_count)
    peer_speeds = {
        f"{precision}, {attention}": _measure_bare_loop(
            build_gpt2(recipe, attention), steps, precision == "bf16", seconds / 4
        )
        for precision, attention in product(("fp32", "bf16"), ("sdpa", "eager"))
    }
    best_variant = max(peer_speeds, key=peer_speeds.get)
    peer_speed = peer_speeds[best_variant]

    speed_cell = f"{throughput.moves_per_second:,.0f}"
    parameter_count = recipe.parameter_count
    if parameter_count > _LARGE_PARAMETER_COUNT:
        lookup_only_count = 0 if recipe.model.tied else recipe.tokenizer.size * recipe.model.width
        flops = 6 * (parameter_count - lookup_only_count) * throughput.tokens_per_second
        speed_cell += f" ({flops / _measure_peak_flops():.0%} of matmul peak)"
    peer_cell = f"{peer_speed:,.0f} (GPT2LMHeadModel, {best_variant})"
    return f"`train {preset}`, moves/s", speed_cell, peer_cell, f"{throughput.moves_per_second / peer_speed:.1f}x"


def _measure_board(seconds: float) -> Row:
    with limit_cores(1):
        throughput = measure_training("board", None, seconds, _SMALL_BOARD | {"batch.micro_batches": 1}, device="cpu")
    return "`train board` at width 32, positions/s on one core", f"{throughput.moves_per_second:,.0f}", "none here", ""


def _generate_with_tinychess() -> int:
    games = generate_games(random.getrandbits(31), 0, 500, split="train", max_plies=_GENERATED_PLIES)
    _, offsets = games.list_positions().list_legal_moves()
    return len(offsets) - 1


def _generate_with_python_chess() -> int:
    board = chess.Board()
    legal_sets = []
    while len(legal_sets) < _GENERATED_PLIES and (legal_moves := list(board.legal_moves)):
        legal_sets.append(legal_moves)
        board.push(random.choice(legal_moves))
    return len(legal_sets)


def _measure_generation(seconds: float) -> Row:
    speed = _measure_rate(_generate_with_tinychess, seconds)
    peer_speed = _measure_rate(_generate_with_python_chess, seconds)
    label = "generating games with legal sets, positions/s"
    return label, f"{speed:,.0f}", f"{peer_speed:,.0f} (python-chess)", f"{speed / peer_speed:.0f}x"


def measure_rows(options: argparse.Namespace) -> Iterator[Row]:
    data = str(options.files[0])
    yield _measure_generation(options.seconds / 5)
    yield _measure_board(options.seconds)
    yield compare_with_gpt2("macher", data, options.seconds, {})
    yield compare_with_gpt2("chess-lm", data, options.seconds, {})
    if DEVICE.type == "cpu":
        # A step of 64 games is a 44th of the preset's, which would overweight Muon 44 times, so both sides use AdamW.
        settings = {"batch.games": 64, "batch.micro_batches": 2, "optimizer.muon_lr": 0.0}
        yield compare_with_gpt2("autocomplete-91m", data, 4 * options.seconds, settings, bucket_count=4)
    else:
        yield compare_with_gpt2("autocomplete-91m", data, 4 * options.seconds, {}, bucket_count=16)
