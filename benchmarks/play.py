"""A player's move beside `pipeline("text-generation")`, on the same model and positions."""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import chess
import numpy as np
import torch
from common import MINIMAL_VALIDATION, SUBMISSIONS_DIRECTORY, Row, limit_cores, time_call
from transformers import (
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteria,
    logging,
    pipeline,
)

import tinychess
from tinychess.arena.protocol import format_prompt
from tinychess.games.games import Games, GameStore
from tinychess.games.generated import generate_games
from tinychess.games.sources import open_games
from tinychess.inference.move_decoder import get_move_decoder, get_notation
from tinychess.models.transformer.gpt2 import convert_gpt2_weights
from tinychess.play.player import Player
from tinychess.submission.model_files import write_model_files

COLUMNS = ("model", "from ply", "player, ms", "`pipeline`, ms", "ratio")

MoveGenerator = Callable[[str], object]  # from a prompt to its next move


class StopAfterOneMove(StoppingCriteria):
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.move_decoder = get_move_decoder(tokenizer, "san")
        self.token_count = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **_: object) -> torch.Tensor:
        self.token_count += 1
        return torch.tensor([self.move_decoder.is_stop_token(int(input_ids[0, -1]), self.token_count > 1)])


def _convert_to_gpt2(model: PreTrainedModel) -> GPT2LMHeadModel:
    """Return the same weights in transformers' own class, which has a KV cache."""
    config = model.config
    sizes = {"n_positions": config.n_ctx, "n_embd": config.width, "n_layer": config.layers, "n_head": config.heads}
    gpt2 = GPT2LMHeadModel(GPT2Config(vocab_size=config.vocab_size, **sizes)).eval()
    gpt2_views = convert_gpt2_weights(gpt2.state_dict(), config.vocab_size, config.n_ctx)
    gpt2_views["embedding.weight"] = gpt2.transformer.wte.weight.data
    weights = model.state_dict()
    for name, view in gpt2_views.items():
        view.copy_(weights[name])
    input_ids = torch.arange(20)[None]
    torch.testing.assert_close(gpt2(input_ids).logits, model(input_ids).logits, atol=1e-2, rtol=1e-3)
    return gpt2


def _build_peer(player: Player, directory: Path) -> MoveGenerator:
    write_model_files(player.model, player.tokenizer, directory)
    if not player.tokenizer.is_fast:
        generate = pipeline("text-generation", str(directory), trust_remote_code=True, device="cpu")
        return lambda prompt: generate(prompt, do_sample=False)
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=True)
    generate = pipeline("text-generation", _convert_to_gpt2(player.model), tokenizer=tokenizer, device="cpu")
    options = {"do_sample": False, "max_new_tokens": 8}
    return lambda prompt: generate(prompt, stopping_criteria=[StopAfterOneMove(player.tokenizer)], **options)


def _find_game(ply_count: int, real_games: GameStore | None) -> Games:
    if real_games:
        games = real_games.take(np.arange(min(len(real_games), 2000)))
    else:
        games = generate_games(0, 0, 500, split="test", max_plies=ply_count)
    return games.take(np.flatnonzero(games.lengths >= ply_count)[:1], ply_count)


def _time_turns(player: Player, peer: MoveGenerator, game: Games, first_ply: int) -> tuple[float, float]:
    """Return both medians in seconds. Each side takes its turns in a row, after one turn that is not timed."""
    words = game.spelled(0, get_notation(player.tokenizer))
    board = chess.Board()
    durations = []
    prompts = []
    for ply, move in enumerate(game.spelled(0)):
        if ply >= first_ply - 2 and (ply - first_ply) % 2 == 0:
            prompts.append(format_prompt(player.tokenizer.bos_token, words[:ply]))
            durations.append(time_call(player.move, board)[1])
        board.push_uci(move)
    peer_durations = [time_call(peer, prompt)[1] for prompt in prompts]
    return statistics.median(durations[1:]), statistics.median(peer_durations[1:])


def _measure_model(
    label: str, model: Path, first_plies: tuple[int, ...], turn_count: int, real_games: GameStore | None = None
) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory, limit_cores(1):
        player = tinychess.load(model)
        peer = _build_peer(player, Path(directory))
        for first_ply in first_plies:
            game = _find_game(first_ply + 2 * turn_count, real_games)
            seconds, peer_seconds = _time_turns(player, peer, game, first_ply)
            cells = f"{1000 * seconds:.1f}", f"{1000 * peer_seconds:.1f}", f"{peer_seconds / seconds:.1f}x"
            yield label, f"{first_ply:,}", *cells


def measure_rows(options: argparse.Namespace) -> Iterator[Row]:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    yield from _measure_model("`record`", SUBMISSIONS_DIRECTORY / "record", (10, 100, 500), 20)
    yield from _measure_model("`record-transformer`", SUBMISSIONS_DIRECTORY / "record-transformer", (10, 100), 20)
    with tempfile.TemporaryDirectory() as directory:
        run_directory = options.omlchet or Path(directory) / "run"
        if not options.omlchet:
            tinychess.train("omlchet", data=options.files[0], steps=100, out=run_directory, settings=MINIMAL_VALIDATION)
        real_games = open_games([str(options.files[0])]).split("train")
        yield from _measure_model("`omlchet`", run_directory, (4, 20, 50), 10, real_games)
