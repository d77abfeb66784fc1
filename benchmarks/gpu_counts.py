"""Count what the CUDA path asks of a GPU, and write the table in docs/speed.md. It needs no GPU, and times nothing.

python benchmarks/gpu_counts.py   # about two minutes on one core
"""

import tempfile
from collections.abc import Iterator
from itertools import pairwise
from unittest import mock

import torch
from common import DOCS_DIRECTORY, MINIMAL_VALIDATION, Row, format_row, format_table, replace_marked_lines
from simulated_cuda import SimulatedRuntime, configure_simulated_device, simulate_cuda
from torch._subclasses import FakeTensorMode
from traffic import TrafficCounter, count_compiled_traffic

from tinychess.api.train import build_recipe, train
from tinychess.artifacts.recipe import Recipe, parse_stored_recipe
from tinychess.games.mix import GameMixer
from tinychess.models.objective import Batch
from tinychess.sweep.dimensions import list_boundary_values
from tinychess.sweep.space import load_space
from tinychess.training.initialization import build_objective
from tinychess.training.shapes import SAMPLE_STEP_COUNT, ShapePlan, get_shape_key
from tinychess.training.stepper import Stepper

COLUMNS = ("count", "limit", "counted")
_COUNTED_STEP_COUNT = 1000
_T4_MEMORY_BYTES = 14.5 * 2**30  # what is left of a 16 GB T4 beside the driver
_STATE_COPY_COUNT = 5  # the parameters, two copies of the gradients, and two of the optimizer's state


def _create_stepper(recipe: Recipe, precision: str, runtime: SimulatedRuntime) -> tuple[Stepper, GameMixer]:
    stepper = Stepper(build_objective(recipe), configure_simulated_device(runtime, recipe.model.family, precision))
    return stepper, GameMixer(recipe.data, None, "train", recipe.seed, recipe.batch.games)


def _build_steps(stepper: Stepper, mixer: GameMixer, step_count: int) -> list[list[Batch]]:
    return [stepper.build_batches(mixer, step) for step in range(step_count)]


def _run_pass(stepper: Stepper, forward: torch.nn.Module, batch: Batch) -> None:
    with stepper.device_config.create_autocast():
        loss = forward(batch).loss
    torch.autograd.grad(loss, stepper.optimizers.parameters)


def count_waits_and_launches() -> tuple[int, int]:
    """Return the maxima over the steps of an fp16 run that reports after every step. The batch size has no effect."""
    runtime = SimulatedRuntime()
    counts = []
    run_step = Stepper.run_step

    def record_counts(*arguments: object) -> torch.Tensor:
        counts.append((runtime.counter.host_wait_count, runtime.counter.launch_count))
        return run_step(*arguments)

    settings = MINIMAL_VALIDATION | {"batch.games": 2, "batch.positions": 1}
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(Stepper, "run_step", record_counts),
        simulate_cuda(runtime),
        runtime.counter,
    ):
        train("board", steps=5, precision="fp16", out=directory, settings=settings)
    wait_counts, launch_counts = zip(*counts[1:], strict=True)  # the first step captures the update
    return tuple(max(end - start for start, end in pairwise(totals)) for totals in (wait_counts, launch_counts))


def count_shapes(stepper: Stepper, mixer: GameMixer) -> int:
    steps = _build_steps(stepper, mixer, _COUNTED_STEP_COUNT)
    shapes = ShapePlan(stepper.objective.batch_layout, steps[:SAMPLE_STEP_COUNT])
    return len({get_shape_key(shapes.pad_batch(batch)) for step in steps for batch in step})


def count_traffic(stepper: Stepper, mixer: GameMixer) -> tuple[float, float]:
    """Return a step's bytes for each position, with and without torch.compile. Both include the optimizer."""
    objective = stepper.objective
    steps = _build_steps(stepper, mixer, SAMPLE_STEP_COUNT)
    batch = ShapePlan(objective.batch_layout, steps).pad_batch(steps[0][0])
    with FakeTensorMode(allow_non_fake_inputs=True), TrafficCounter() as eager_counter:
        _run_pass(stepper, objective, batch)
    compiled_objective = torch.compile(objective, dynamic=False, fullgraph=True)
    compiled_bytes = count_compiled_traffic(lambda: _run_pass(stepper, compiled_objective, batch))
    for parameter in objective.parameters():
        parameter.grad = torch.ones_like(parameter)
    with TrafficCounter() as update_counter:
        stepper.optimizers.update_parameters(1.0, torch.ones(()))
    pass_bytes = compiled_bytes, eager_counter.byte_count
    return tuple((byte_count + update_counter.byte_count) / batch.trained_move_count for byte_count in pass_bytes)


def _list_largest_winners() -> Iterator[Recipe]:
    """Yield each family's winner at the last choice or the upper bound of every searched setting."""
    recipes = {}
    for candidate in load_space("gpu-hour").candidates:
        values = {key: list_boundary_values(dimension)[-1] for key, dimension in candidate.dimensions.items()}
        recipe = parse_stored_recipe(candidate.build_winner_table(candidate.build_recipe(values)))
        recipes.setdefault(recipe.model.family, recipe)
    yield from recipes.values()


def count_peak_memory(recipe: Recipe) -> tuple[int, int]:
    """Return the planned number of parts on a T4, and the peak bytes without torch.compile.

    The peak is the graphs' pool and the warm-up of a further shape, each as large as a padded part's activations.
    """
    runtime = SimulatedRuntime(_T4_MEMORY_BYTES)
    stepper, mixer = _create_stepper(recipe, "fp16", runtime)
    objective = stepper.objective
    steps = _build_steps(stepper, mixer, SAMPLE_STEP_COUNT)
    layout = objective.batch_layout

    def run_fake_pass(padded_batch: Batch) -> None:
        with FakeTensorMode(allow_non_fake_inputs=True), runtime.counter:
            _run_pass(stepper, objective, padded_batch)

    def run_trial_pass(batch: Batch) -> None:
        """Only a padded batch avoids the CPU's kernels, which cannot take fake tensors."""
        run_fake_pass(layout.pad_batch(batch, layout.measure_batch(batch)))

    stepper.splitter.plan_part_count(runtime, objective, steps[0][0], recipe.batch.games, run_trial_pass)
    parts = list(map(stepper.splitter.split_batches, steps))
    padded_part = ShapePlan(layout, parts).pad_batch(parts[0][0])
    activation_bytes = runtime.measure_peak_memory(lambda: run_fake_pass(padded_part))
    state_bytes = _STATE_COPY_COUNT * sum(parameter.nbytes for parameter in objective.parameters())
    return stepper.splitter.part_count, 2 * activation_bytes + state_bytes


def count_rows() -> Iterator[Row]:
    wait_count, launch_count = count_waits_and_launches()
    yield "host waits in a step", "0", str(wait_count)
    yield "launches from the host in a step", "20", str(launch_count)
    stepper, mixer = _create_stepper(build_recipe("board", {}, {}), "bf16", SimulatedRuntime())
    yield f"distinct batch shapes in {_COUNTED_STEP_COUNT:,} steps", "4", str(count_shapes(stepper, mixer))
    compiled_bytes, eager_bytes = count_traffic(stepper, mixer)
    yield "memory traffic for a position, compiled", "7 MB", f"{compiled_bytes / 1e6:.1f} MB"
    yield "the same in a run that is too short to compile", "none", f"{eager_bytes / 1e6:.1f} MB"
    for recipe in _list_largest_winners():
        part_count, peak_bytes = count_peak_memory(recipe)
        label = f"peak memory of the largest {recipe.model.family} winner of `gpu-hour` on a T4"
        result = f"{peak_bytes / 2**30:.1f} GiB, with {recipe.batch.games:,} games in {part_count} parts"
        yield label, f"{_T4_MEMORY_BYTES / 2**30} GiB", result


def main() -> None:
    lines = format_table(COLUMNS, [])
    for row in count_rows():
        lines.append(format_row(row))
        print(lines[-1], flush=True)
    replace_marked_lines(DOCS_DIRECTORY / "speed.md", "gpu_counts", lines)


if __name__ == "__main__":
    main()
