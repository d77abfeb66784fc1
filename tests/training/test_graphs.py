"""The CUDA step on a simulated device: graphs, their fallbacks, and recovery from out-of-memory errors."""

import csv
import random
from functools import cache
from itertools import count

import pytest
import torch
from family_support import assert_norms_close, assert_parts_sum_to_batch, build_tiny_objective, get_tiny_settings

from benchmarks.simulated_cuda import SimulatedRuntime, configure_simulated_device, simulate_cuda
from tinychess.api.train import train
from tinychess.artifacts import runs
from tinychess.errors import ConfigError
from tinychess.games.mix import GameMixer
from tinychess.models.objective import LossOutput
from tinychess.training import trainer
from tinychess.training.devices import DeviceConfig, configure_device
from tinychess.training.memory import run_on_cpu_if_out_of_memory
from tinychess.training.shapes import ShapePlan, get_shape_key
from tinychess.training.stepper import Stepper

SETTINGS = {"batch.games": 8, "batch.micro_batches": 1, "batch.positions": 2, "data.min_plies": 5}
FAMILY_NAMES = ["board", "transformer"]


def build_objective(family_name, settings=None):
    torch.manual_seed(0)
    return build_tiny_objective(family_name, SETTINGS | (settings or {}))


def create_mixer(objective):
    return GameMixer(objective.settings.data, None, "train", 0, objective.settings.batch.games)


def train_three_steps(stepper, before_step=lambda step: None):
    """Return each step's loss sums, followed by the change of each parameter."""
    parameters = list(stepper.objective.parameters())
    initial_values = [parameter.detach().clone() for parameter in parameters]
    sums = []
    with stepper.prefetch_batches(create_mixer(stepper.objective), 0) as step_batches:
        for step, rate_factor in enumerate((0.1, 0.3, 0.2)):
            before_step(step)
            sums.append(stepper.run_step(next(step_batches), rate_factor))
    changes = [
        (parameter.detach() - value).flatten() for parameter, value in zip(parameters, initial_values, strict=True)
    ]
    return [*sums, torch.cat(changes)]


@cache
def train_on_cpu(family_name, micro_batch_count=1):
    objective = build_objective(family_name, {"batch.micro_batches": micro_batch_count})
    return train_three_steps(Stepper(objective, configure_device(family_name, "cpu", "fp32")))


def assert_same_training(actual, expected):
    assert_norms_close(actual[:-1], expected[:-1], 1e-3)
    assert_norms_close(actual[-1:], expected[-1:], 0.02)


def create_stepper(family_name, runtime=None, settings=None, **options):
    device_config = configure_simulated_device(runtime or SimulatedRuntime(), family_name, **options)
    return Stepper(build_objective(family_name, settings), device_config)


def assert_one_warning(caplog, text):
    (message,) = caplog.messages
    assert text in message
    assert "\n" not in message


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_graphs_train_like_the_cpu(family_name, caplog):
    stepper = create_stepper(family_name, settings={"batch.micro_batches": 2})
    assert_same_training(train_three_steps(stepper), train_on_cpu(family_name, 2))
    assert stepper.uses_graphs
    assert stepper.device_config.runtime.capture_count == 2
    assert not caplog.messages


@pytest.mark.parametrize("tokenizer_name", ["square-pair", "uci", "san"])
def test_board_model_with_latent_fields_is_split_padded_and_captured(tokenizer_name, caplog):
    stepper = create_stepper("board", settings={"tokenizer.name": tokenizer_name, "batch.games": 2})
    with stepper.prefetch_batches(create_mixer(stepper.objective), 0) as step_batches:
        assert_parts_sum_to_batch(stepper.objective, next(step_batches)[0], 3)
    assert stepper.uses_graphs
    assert stepper.objective.kernels.is_enabled
    assert not caplog.messages


def test_run_on_cuda_has_no_host_wait_and_few_launches_between_validations(tmp_path, monkeypatch):
    runtime = SimulatedRuntime()
    counts = []
    run_step = Stepper.run_step

    def record_counts(*arguments):
        counts.append((runtime.counter.host_wait_count, runtime.counter.launch_count))
        return run_step(*arguments)

    monkeypatch.setattr(Stepper, "run_step", record_counts)
    with simulate_cuda(runtime), runtime.counter:
        train("board", steps=5, precision="fp16", out=tmp_path, settings=get_tiny_settings("board") | SETTINGS)
    wait_counts, launch_counts = torch.tensor(counts).diff(dim=0)[1:].T
    assert wait_counts.tolist() == [0, 0, 0]
    assert launch_counts.max() <= 20
    curve_rows = csv.DictReader((tmp_path / runs.CURVES_FILE).read_text().splitlines())
    assert [row["step"] for row in curve_rows] == ["1", "2", "3", "4", "5"]


def test_rare_large_batches_share_an_overflow_shape():
    objective = build_objective("transformer")
    stepper = Stepper(objective, configure_device("transformer", "cpu"))
    steps = [stepper.build_batches(create_mixer(objective), step) for step in range(100)]
    shapes = ShapePlan(objective.batch_layout, steps[:2])
    assert 1 < len({get_shape_key(shapes.pad_batch(batch)) for (batch,) in steps}) <= 4


class FailingRuntime(SimulatedRuntime):
    def __init__(self, first_failing_capture):
        super().__init__()
        self._first_failing_capture = first_failing_capture

    def capture_graph(self, function):
        if self.capture_count >= self._first_failing_capture:
            raise RuntimeError("operation not permitted when stream is capturing\nand a second line")
        return super().capture_graph(function)


@pytest.mark.parametrize(
    ("first_failing_capture", "feature"), [(0, "CUDA graphs"), (1, "a CUDA graph of the optimizer")]
)
def test_failed_capture_falls_back_with_one_line(first_failing_capture, feature, caplog):
    stepper = create_stepper("transformer", FailingRuntime(first_failing_capture))
    assert_same_training(train_three_steps(stepper), train_on_cpu("transformer"))
    assert_one_warning(caplog, f"without {feature}: operation not permitted")


def read_value(module, inputs):
    inputs[0].sum().item()


def count_calls(module, inputs):
    module.call_count = getattr(module, "call_count", 0) + 1


def draw_python_number(module, inputs):
    random.random()


@pytest.mark.parametrize(
    ("hook", "cause"), [(read_value, "not permitted"), (count_calls, "attribute"), (draw_python_number, "random")]
)
def test_model_that_a_graph_cannot_replay_trains_eagerly(hook, cause, caplog):
    stepper = create_stepper("transformer")
    stepper.objective.model.blocks[0].register_forward_pre_hook(hook)
    assert_same_training(train_three_steps(stepper), train_on_cpu("transformer"))
    assert not stepper.uses_graphs
    assert_one_warning(caplog, cause)


def fail_to_compile(objective, batch):
    raise ValueError("no C compiler was found\nand a second line")


def compute_wrong_loss(objective, batch):
    loss, components = objective(batch)
    return LossOutput(1.1 * loss, components)


def compute_one_wrong_gradient(objective, batch):
    loss, components = objective(batch)
    term = objective.model.final_norm.bias.sum()
    return LossOutput(loss + term - term.detach(), components)


@pytest.mark.parametrize(
    ("forward", "cause", "uses_graphs"),
    [
        (fail_to_compile, "no C compiler", True),
        (fail_to_compile, "no C compiler", False),
        (compute_wrong_loss, "the loss differs", True),
        (compute_one_wrong_gradient, "a gradient differs", True),
    ],
)
def test_failed_or_wrong_compilation_falls_back_with_one_line(forward, cause, uses_graphs, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda objective, dynamic: lambda batch: forward(objective, batch))
    device_config = configure_simulated_device(SimulatedRuntime() if uses_graphs else None, "transformer", compile=True)
    stepper = Stepper(build_objective("transformer"), device_config)
    assert_same_training(train_three_steps(stepper), train_on_cpu("transformer"))
    assert (stepper.uses_graphs, stepper.is_compiled) == (uses_graphs, False)
    assert_one_warning(caplog, f"without torch.compile: {cause}")


@pytest.mark.parametrize(("min_seconds", "is_compiled"), [(1e-9, True), (1e9, False)])
def test_only_a_long_run_is_compiled(tmp_path, min_seconds, is_compiled, monkeypatch):
    monkeypatch.setattr(trainer, "_SPEED_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(trainer, "_MIN_COMPILED_RUN_SECONDS", min_seconds)
    with simulate_cuda(SimulatedRuntime()), torch.compiler.set_stance("force_eager"):
        result = train("transformer", steps=3, out=tmp_path, settings=get_tiny_settings("transformer"))
    assert result["machine"]["compile"] == is_compiled


def test_graph_with_dropout_is_verified_without_it_and_draws_new_masks(caplog):
    stepper = create_stepper("transformer", settings={"model.dropout": 0.2})
    with stepper.prefetch_batches(create_mixer(stepper.objective), 0) as step_batches:
        batches = next(step_batches)
        first_sums, second_sums = [stepper.run_step(batches, 0.0) for _ in range(2)]
    assert stepper.uses_graphs
    assert first_sums[1] != second_sums[1]
    assert not caplog.messages


def test_fp16_overflow_skips_the_update_and_halves_the_scale():
    stepper = create_stepper("board", precision="fp16")
    with stepper.prefetch_batches(create_mixer(stepper.objective), 0) as step_batches:
        stepper.scaler.scale.fill_(8)
        stepper.run_step(next(step_batches), 1.0)
        tensors = [*stepper.objective.parameters(), *stepper.optimizers.get_state().values()]
        expected = [tensor.clone() for tensor in tensors]
        stepper.scaler.scale.fill_(2**40)
        stepper.run_step(next(step_batches), 1.0)
        assert all(map(torch.equal, tensors, expected))
        assert stepper.scaler.scale == 2**39
        stepper.scaler.load_state({"scale": 8.0, "_growth_tracker": 1999})
        stepper.run_step(next(step_batches), 1.0)
    assert stepper.uses_graphs
    assert not any(map(torch.equal, tensors[:3], expected))
    assert stepper.scaler.get_state() == {"scale": 16.0, "_growth_tracker": 0}


def test_mps_pads_batches_without_graphs(monkeypatch):
    expected = train_on_cpu("transformer")
    monkeypatch.setattr(DeviceConfig, "get_kernel_device", lambda config: torch.device("mps"))
    stepper = Stepper(build_objective("transformer"), configure_device("transformer", "cpu", "fp32"))
    shapes = []
    stepper.objective.register_forward_pre_hook(lambda module, inputs: shapes.append(get_shape_key(inputs[0])))
    assert_same_training(train_three_steps(stepper), expected)
    assert (len(shapes), len(set(shapes))) == (3, 1)


# Memory


def measure_pass_memory(stepper):
    (batch,) = stepper.build_batches(create_mixer(stepper.objective), 0)
    runtime = SimulatedRuntime()
    with runtime.counter:
        return runtime.measure_peak_memory(lambda: stepper.objective(batch).loss.backward())


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_batches_are_sized_to_the_memory_before_any_error(family_name, caplog):
    stepper = create_stepper(family_name, settings={"batch.positions": 16})
    expected = train_three_steps(
        Stepper(build_objective(family_name, {"batch.positions": 16}), configure_device(family_name, "cpu", "fp32"))
    )
    counter = stepper.device_config.runtime.counter
    counter.memory_limit = (
        2 * measure_pass_memory(stepper) + 20 * sum(each.nbytes for each in stepper.objective.parameters()) // 2
    )
    with counter:
        assert_same_training(train_three_steps(stepper), expected)
    assert stepper.splitter.part_count > 1
    assert stepper.uses_graphs
    assert not caplog.messages


def inject_memory_errors(objective, failing_pass_indices):
    """Raise in those forward passes, counted from now."""
    pass_indices = count()

    def raise_error(module, inputs):
        if next(pass_indices) in failing_pass_indices:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    objective.register_forward_pre_hook(raise_error)


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
@pytest.mark.parametrize("uses_graphs", [False, True])
def test_out_of_memory_during_a_run_continues_with_the_same_gradients(family_name, uses_graphs, caplog):
    device_config = configure_simulated_device(SimulatedRuntime() if uses_graphs else None, family_name)
    stepper = Stepper(build_objective(family_name), device_config)

    def fail_in_second_step(step):
        if step == 1:
            stepper.release_memory()  # so that a graph is captured, which allocates
            inject_memory_errors(stepper.objective, {0, 2})  # the second error follows one part's gradients

    assert_same_training(train_three_steps(stepper, fail_in_second_step), train_on_cpu(family_name))
    assert (stepper.splitter.part_count, stepper.uses_graphs) == (4, uses_graphs)
    assert ["ran out of memory" in message for message in caplog.messages] == [True, True]


def test_out_of_memory_in_a_validation_gives_the_same_losses():
    stepper = Stepper(build_objective("transformer"), configure_device("transformer", "cpu", "fp32"))
    batches = stepper.build_batches(create_mixer(stepper.objective), 0)
    expected = stepper.measure_losses(batches)
    inject_memory_errors(stepper.objective, {0})
    assert_norms_close([stepper.measure_losses(batches)], [expected], 1e-5)


def test_batch_that_cannot_be_split_further_is_a_one_line_error():
    stepper = create_stepper("transformer")
    inject_memory_errors(stepper.objective, range(1000))
    with pytest.raises(ConfigError, match=r"^The device ran out of memory in a micro-batch .*\.$"):
        train_three_steps(stepper)


@pytest.mark.parametrize(
    ("error_count", "expected_calls"),
    [(1, ["score", "release", "score"]), (2, ["score", "release"] * 2 + ["cpu", "score", "back"])],
)
def test_scoring_that_runs_out_of_memory_is_repeated_and_then_moves_to_the_cpu(error_count, expected_calls):
    calls = []
    model = torch.nn.Linear(1, 1)
    model.cpu = lambda: calls.append("cpu")
    model.to = lambda device: calls.append("back")

    def score_model():
        calls.append("score")
        if calls.count("score") <= error_count:
            raise RuntimeError("MPS backend out of memory")
        return 7

    assert run_on_cpu_if_out_of_memory(score_model, model, lambda: calls.append("release")) == 7
    assert calls == expected_calls
