"""The board model's CPU fast path gives plain torch's loss and gradients, also for a copy and after edits."""

import copy
import operator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from board_support import (
    CPU,
    assert_all_close,
    assert_kernels_match_plain_torch,
    build_batch,
    build_board_objective,
    compute_loss_and_gradients,
)
from support import generate_varied_games
from torch import nn

from tinychess.api.new import new
from tinychess.errors import ConfigError
from tinychess.games.games import Games
from tinychess.games.mix import GameMixer
from tinychess.kernels import tracing
from tinychess.kernels.slot_fusion import get_program
from tinychess.models.board import modeling
from tinychess.models.board.fast_path import FastBoardModel
from tinychess.training.devices import configure_device
from tinychess.training.stepper import Stepper

TWO_LAYERS = {"model.layers": 2}
BLOCK_STEP_COUNT = 10  # 2 norms, 6 linear layers, the pair scores and the attention
HEAD_STEP_COUNT = 9  # the norm, the promotion and map layers, and 3 steps for each pair scorer
TRUNK_STEP_COUNT = 2 * BLOCK_STEP_COUNT + HEAD_STEP_COUNT


def list_program_sizes(objective):
    """Return the number of steps in each fused program, and whether the last one includes the loss."""
    calls = [node for node in objective.traced_model.prepare(objective).nodes if get_program(node)]
    return [len(get_program(call).steps) for call in calls], calls[-1].meta.get("includes_loss", False)


@pytest.mark.parametrize("width", [13, 64])
def test_board_kernels_match_plain_torch(width):
    objective = build_board_objective({"model.width": width, "model.move_width": width})
    assert_kernels_match_plain_torch(objective, build_batch(objective))


def test_board_kernels_give_the_gradient_of_played_promotions():
    objective = build_board_objective({"batch.positions": 21})
    opening = ["e2e4", "d7d5", "e4d5", "c7c6", "d5c6", "a7a6", "c6b7", "a6a5"]
    games = Games.from_uci([[*opening, last_move] for last_move in ("b7a8n", "b7c8q", "a2a3", "b7a8r")])
    batch = build_batch(objective, games, human_game_count=3)
    assert set((batch.played_moves >> 12).tolist()) == {-1, 0, 2, 5}
    assert_kernels_match_plain_torch(objective, batch)


def test_forward_gives_the_logits_of_the_training_methods():
    objective = build_board_objective()
    model = objective.model
    games = generate_varied_games(1, max_plies=150)
    batch = build_batch(objective, games)
    ids, game_offsets, prompt_ends = objective.move_encoder.encode_games(games)
    moves = model.embed_moves(batch.ids, batch.move_indices, batch.move_count)
    memory = model.compute_memory_state(moves, batch.first_moves, batch.last_moves, batch.span)
    all_move_logits = model.compute_move_logits(
        model.compute_outputs(memory, moves, batch.first_moves, batch.last_moves)
    )
    first_square_id = model.config.separator_id + 1
    for last_move, move_logits in zip(batch.last_moves[::7], all_move_logits[::7], strict=True):
        game_index = games.list_positions().game_indices[last_move]
        prompt = torch.from_numpy(ids[game_offsets[game_index] : prompt_ends[last_move]])
        source_id = model(prompt[None]).logits[0, -1].argmax()
        source = source_id - first_square_id
        assert source == move_logits.argmax() // 64
        logits = model(torch.cat([prompt, source_id[None]])[None]).logits[0, -1]
        target_logits = logits[first_square_id : first_square_id + 64]
        torch.testing.assert_close(target_logits, move_logits[source] - move_logits.max(), atol=1e-3, rtol=1e-3)


def test_move_indices_continue_across_games_and_count_each_header_once():
    objective = build_board_objective({"tokenizer.ratings": True})
    token_to_id = objective.move_encoder.token_to_id
    bos = objective.move_encoder.tokenizer.bos_token
    first_game = [bos, "<white:1500>", "WP", "e2", "e4", " ", "BP", "e7", "e5", " "]
    ids = torch.tensor([token_to_id[token] for token in [*first_game, bos, bos, "WN", "g1"]])
    assert objective.model.number_moves(ids).tolist() == [0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 4, 5, 5]


def keep_model(model, monkeypatch):
    pass


def share_query(model, monkeypatch):
    def forward(scorer, x):
        query = scorer.query(x)
        key = scorer.key(x)
        modeling.apply_rms_norm(key)  # no output depends on this step
        scores = modeling.compute_pair_scores(query, key, scorer.tables())
        return modeling.compute_pair_scores(query, query, scorer.tables()) + scores

    model.preference.__class__ = type("SharedQueryScorer", (modeling.PairScorer,), {"forward": forward})


def share_attention_inputs(model, monkeypatch):
    def forward(block, x, context):
        weights = (block.scores(modeling.apply_rms_norm(x)) + context).sigmoid()
        values = block.value(x).relu().square()
        for _ in range(2):
            x = x + block.out(modeling.mix_values(weights, block.tables(), values))
        return x + block.down(block.up(modeling.apply_rms_norm(x)))

    monkeypatch.setattr(modeling.Block, "forward", forward)


def share_weights(model, monkeypatch):
    model.blocks[1] = model.blocks[0]


def add_layer(model, monkeypatch):
    """A zero-initialised residual layer after the first block."""
    model.blocks[0].extra = nn.Linear(model.config.width, model.config.width, bias=False)
    nn.init.zeros_(model.blocks[0].extra.weight)
    model.blocks[0].register_forward_hook(lambda block, inputs, x: x + block.extra.weight @ x)


def add_skip_connection(model, monkeypatch):
    model.blocks[1].register_forward_hook(lambda block, inputs, x: x + inputs[0])


def replace_norm(model, monkeypatch):
    monkeypatch.setattr(modeling, "apply_rms_norm", torch.tanh)


def change_norm_epsilon(model, monkeypatch):
    monkeypatch.setattr(modeling, "apply_rms_norm", lambda x: x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt())


def broadcast_addend(model, monkeypatch):
    model.blocks[0].down.register_forward_hook(lambda layer, inputs, output: output + layer.bias[:, None])


def add_untraceable_block(model, monkeypatch):
    class BranchingBlock(modeling.Block):
        def forward(self, x, context):
            return super().forward(x, context) if x.abs().sum() > 0 else x

    model.blocks[0].__class__ = BranchingBlock


def scale_legality(model, monkeypatch):
    compute_outputs = modeling.BoardModel.compute_outputs

    def compute_scaled_outputs(*arguments):
        outputs = compute_outputs(*arguments)
        return outputs._replace(legality=outputs.legality / 2)

    monkeypatch.setattr(modeling.BoardModel, "compute_outputs", compute_scaled_outputs)


def limit_memory_window(model, monkeypatch):
    scan_memory = modeling.scan_memory
    monkeypatch.setattr(modeling, "scan_memory", lambda *arguments: scan_memory(*arguments[:-1], 4))


EDITS = [  # the edit, the number of steps in each program, and whether the loss is fused with the last
    (keep_model, [TRUNK_STEP_COUNT], True),
    (share_query, [TRUNK_STEP_COUNT + 2], True),
    (share_attention_inputs, [TRUNK_STEP_COUNT + 4], True),
    (share_weights, [TRUNK_STEP_COUNT], True),
    (add_layer, [BLOCK_STEP_COUNT, BLOCK_STEP_COUNT + HEAD_STEP_COUNT], True),
    (add_skip_connection, [2 * BLOCK_STEP_COUNT, HEAD_STEP_COUNT], True),
    (replace_norm, [6, 2, 6, 2, 8], True),
    (change_norm_epsilon, [6, 2, 6, 2, 8], True),
    (broadcast_addend, [BLOCK_STEP_COUNT, BLOCK_STEP_COUNT + HEAD_STEP_COUNT], True),
    (add_untraceable_block, [BLOCK_STEP_COUNT + HEAD_STEP_COUNT], True),
    (scale_legality, [TRUNK_STEP_COUNT - 1], False),
    (limit_memory_window, [TRUNK_STEP_COUNT], True),
]


@pytest.mark.parametrize(("edit", "program_sizes", "is_loss_fused"), EDITS)
def test_edited_model_trains_with_the_rest_fused(edit, program_sizes, is_loss_fused, monkeypatch):
    objective = build_board_objective(TWO_LAYERS)
    edit(objective.model, monkeypatch)
    batch = build_batch(objective)
    expected = compute_loss_and_gradients(objective, batch)
    weights = copy.deepcopy(objective.state_dict())
    random_state = torch.get_rng_state()
    stepper = Stepper(objective, configure_device("board", "cpu", "fp32"))
    with stepper.prefetch_batches(GameMixer(objective.settings.data, None, "train", 0, 4), 0):
        assert objective.kernels.is_enabled
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(objective.state_dict(), weights, atol=0, rtol=0)
    assert list_program_sizes(objective) == (program_sizes, is_loss_fused)
    assert_all_close(compute_loss_and_gradients(objective, batch), expected)


def test_copy_with_renamed_operations_gets_the_builtin_graph(tmp_path):
    path = new(tmp_path / "custom", family="board") / "model.py"
    source = path.read_text("utf-8")
    for name in ("apply_rms_norm", "mix_values", "scan_memory", "SlotLinear", "PairTables"):
        source = source.replace(name, f"{name}2")
    path.write_text(source, "utf-8")
    copied = build_board_objective(TWO_LAYERS, preset=path.parent)
    builtin = build_board_objective(TWO_LAYERS)
    assert not isinstance(copied.model, modeling.BoardModel)
    operations = []
    for objective in (copied, builtin):
        assert_kernels_match_plain_torch(objective, build_batch(objective))
        nodes = objective.traced_model.prepare(objective).nodes
        assert operator.matmul not in [node.target for node in nodes]
        operations.append([(node.op, tracing.get_rule(node)) for node in nodes])
        assert list_program_sizes(objective) == ([TRUNK_STEP_COUNT], True)
    assert operations[0] == operations[1]
    group_sizes = [[len(group.parameters) for group in each.build_parameter_groups()] for each in (copied, builtin)]
    assert group_sizes[0] == group_sizes[1]


def test_untraceable_model_trains_in_plain_torch(monkeypatch):
    scan_memory = modeling.scan_memory
    monkeypatch.setattr(modeling, "scan_memory", lambda *arguments: scan_memory(*arguments[:-1], len(arguments[0])))
    objective = build_board_objective({"batch.positions": 2})
    batch = build_batch(objective)
    expected = compute_loss_and_gradients(objective, batch)
    objective.enable_fast_paths(CPU, "fp32", is_compiled=False)
    assert not objective.kernels.is_enabled
    assert_all_close(compute_loss_and_gradients(objective, batch), expected)


def test_threads_share_one_trace(monkeypatch):
    traced_modes = []
    trace_function = tracing.trace_function

    def record_trace(function, module, example_inputs):
        traced_modes.append(module.training)
        return trace_function(function, module, example_inputs)

    monkeypatch.setattr(tracing, "trace_function", record_trace)
    objective = build_board_objective()
    batch = build_batch(objective)
    objective.enable_fast_paths(CPU, "fp32", is_compiled=False)
    objective.eval()
    with ThreadPoolExecutor(4) as pool:
        first_results, *other_results = pool.map(lambda _: compute_loss_and_gradients(objective, batch), range(8))
    assert traced_modes == [True, False]
    for results in other_results:
        assert_all_close(results, first_results, tolerance=0)


@pytest.mark.parametrize("frozen_weights", [False, True])
@torch.no_grad()
def test_fast_inference_follows_the_weights_unless_they_are_frozen(frozen_weights):
    objective = build_board_objective({"model.value_head": True})
    model = objective.model.eval()
    batch = build_batch(objective)

    def run_methods(runner):
        moves = runner.embed_moves(batch.ids, batch.move_indices, batch.move_count)
        initial_state = 2 * model.initial.weight
        memory = runner.compute_memory_state(moves, batch.first_moves, batch.last_moves, batch.span, initial_state)
        return runner.compute_outputs(memory, moves, batch.first_moves, batch.last_moves)

    fast_model = FastBoardModel(model, frozen_weights=frozen_weights)
    original_outputs = run_methods(model)
    assert_all_close(run_methods(fast_model), original_outputs)
    model.blocks[0].up.weight.mul_(2)
    assert_all_close(run_methods(fast_model), original_outputs if frozen_weights else run_methods(model))


def test_training_a_version_1_copy_names_the_upgrade_step():
    objective = build_board_objective()
    version_1_model = type("Version1Model", (), dict.fromkeys(["read_moves", "recall", "judge"]))()
    family = objective.settings.family
    assert family.recognizes_model(version_1_model)
    with pytest.raises(ConfigError, match=r"release 0\.1\.0.*`tinychess new DIRECTORY --family board`"):
        family.build_objective(version_1_model, objective.move_encoder, objective.settings)
    with pytest.raises(ConfigError, match="lacks `number_moves`"):
        family.build_objective(nn.Identity(), objective.move_encoder, objective.settings)
