"""Check the CUDA path against the CPU, and time it beside a compiled transformers loop, in under five minutes.

python benchmarks/gpu.py games.pgn.zst                  # all presets
python benchmarks/gpu.py games.pgn.zst --preset board   # for a machine with few cores or little memory
python benchmarks/gpu.py games.pgn.zst --simulate       # tiny models on the CPU: this only tests the script

Each measurement has a process. They compile at the same time, and are then timed one after another.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common import Row, Settings, format_table
from simulated_cuda import SimulatedRuntime, configure_simulated_device
from training import DEVICE, UNFILTERED, build_gpt2, prepare_padded_steps

from tinychess.api.train import build_recipe
from tinychess.artifacts.recipe import Recipe
from tinychess.games.mix import GameMixer
from tinychess.games.sources import open_games
from tinychess.kernels.perturbation import perturb_weights
from tinychess.models.objective import map_batch_tensors
from tinychess.training.devices import DeviceConfig, configure_device
from tinychess.training.initialization import build_objective
from tinychess.training.stepper import Stepper

COLUMNS = ("work", "target on an H100", "compiled", "not compiled", "transformers loop", "difference from the CPU")
_PREPARATION_TIMEOUT_SECONDS = 200
_TOTAL_TIMEOUT_SECONDS = 285
_EXIT_TIMEOUT_SECONDS = 3
_TIMED_SECONDS = 4.0
_SIMULATED_TIMED_SECONDS = 0.2
_WARM_UP_SHARE = 0.25  # of the timed seconds; it also empties the prefetch queue if batches are the limit
_COMPARED_GAME_COUNT = 4
_MAX_CPU_DIFFERENCE = 0.1  # relative, of the loss and of the whole gradient
_FAILURE_PREFIX = "failed"
_SIMULATED_SETTINGS = {"model.layers": 1, "model.width": 16, "model.heads": 2, "model.feed_forward": 16}


class Workload(NamedTuple):
    unit: str
    target: str
    settings: Settings
    peer_preset: str  # GPT-2 has this preset's shape and games


WORKLOADS = {
    "board": Workload("positions", "300,000", {"batch.games": 512}, "macher"),
    "macher": Workload("moves", "twice the loop", {}, "macher"),
    "autocomplete-91m": Workload("tokens", "421,000", {}, "autocomplete-91m"),
}


class Task(NamedTuple):
    preset: str
    is_peer: bool
    data: str
    is_simulated: bool

    def build_recipe(self) -> Recipe:
        settings = {**WORKLOADS[self.preset].settings, **UNFILTERED}
        if self.is_simulated:
            settings |= _SIMULATED_SETTINGS | {"batch.games": 4, "batch.micro_batches": 2}
        return build_recipe(self.preset, settings, {})

    def configure_device(self, recipe: Recipe) -> DeviceConfig:
        if self.is_simulated:
            return configure_simulated_device(SimulatedRuntime(), recipe.model.family, compile=True)
        return configure_device(recipe.model.family, "cuda", compile=True)

    def measure_rate(self, run_step: Callable[[], int], device_config: DeviceConfig) -> str:
        """Return the items a second, including the device's time to finish. Each step returns its item count."""
        seconds = _SIMULATED_TIMED_SECONDS if self.is_simulated else _TIMED_SECONDS
        for duration in (_WARM_UP_SHARE * seconds, seconds):
            item_count = 0
            start_time = time.perf_counter()
            while time.perf_counter() - start_time < duration:
                item_count += run_step()
            device_config.synchronize_device()
        return f"{item_count / (time.perf_counter() - start_time):,.0f}"


def _compare_with_cpu(recipe: Recipe, mixer: GameMixer, device_config: DeviceConfig) -> str:
    """Compare the device's eager step with plain fp32 torch. The trainer compares its graphs with that step."""
    objective = build_objective(recipe).eval()
    perturb_weights(objective)
    sample = mixer.sample_games(0).take(np.arange(_COMPARED_GAME_COUNT))
    batch = objective.build_batch(sample, np.random.default_rng(0))

    def flatten_result(loss: torch.Tensor) -> list[torch.Tensor]:
        gradients = torch.autograd.grad(loss, list(objective.parameters()), materialize_grads=True)
        return [loss.detach().cpu(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()]

    expected = flatten_result(objective(batch).loss)
    objective.to(device_config.device)
    objective.enable_fast_paths(device_config.get_kernel_device(), device_config.precision, False)
    with device_config.create_autocast():
        loss = objective(map_batch_tensors(batch, device_config.copy_to_device)).loss
    pairs = zip(flatten_result(loss), expected, strict=True)
    differences = [float((actual - reference).norm() / reference.norm()) for actual, reference in pairs]
    description = "loss {:.2%}, gradients {:.2%}".format(*differences)
    return (
        description if all(each <= _MAX_CPU_DIFFERENCE for each in differences) else f"{_FAILURE_PREFIX}: {description}"
    )


def _measure_tinychess(task: Task, wait_for_turn: Callable[[], None]) -> list[str]:
    recipe = task.build_recipe()
    device_config = task.configure_device(recipe)
    games = open_games([task.data], recipe.data.filters).split("train")
    mixer = GameMixer(recipe.data, games, "train", recipe.seed, recipe.batch.games)
    difference = _compare_with_cpu(recipe, mixer, device_config)
    stepper = Stepper(build_objective(recipe).train(), device_config)
    counts_tokens = WORKLOADS[task.preset].unit == "tokens"
    with stepper.prefetch_batches(mixer, 0) as step_batches:

        def run_step() -> int:
            batches = next(step_batches)
            stepper.run_step(batches, 0.1)
            return sum(batch.token_count if counts_tokens else batch.trained_move_count for batch in batches)

        def measure_step(should_be_compiled: bool) -> str:
            run_step()  # captures the update
            rate = task.measure_rate(run_step, device_config)
            has_fallen_back = not stepper.uses_graphs or stepper.is_compiled != should_be_compiled
            return f"{_FAILURE_PREFIX}: {rate} after a fallback" if has_fallen_back else rate

        wait_for_turn()
        compiled_rate = measure_step(should_be_compiled=True)
        stepper.capture_graphs(should_compile=False)
        return [compiled_rate, measure_step(should_be_compiled=False), difference]


def _measure_peer(task: Task, wait_for_turn: Callable[[], None]) -> list[str]:
    """A plain AdamW loop over batches that are already on the device, in buckets of games of similar length."""
    recipe = task.build_recipe()
    device_config = task.configure_device(recipe)
    bucket_count = max(1, recipe.batch.micro_batches)
    steps = prepare_padded_steps(recipe, task.data, bucket_count)
    counts_tokens = WORKLOADS[task.preset].unit == "tokens"
    item_counts = [
        sum(int(ids.count_nonzero()) if counts_tokens else move_count for ids, move_count in step) for step in steps
    ]
    model = build_gpt2(recipe, "sdpa")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    has_one_shape = len({batch.token_ids.shape for step in steps for batch in step}) == 1
    compiled_model = torch.compile(model, dynamic=not has_one_shape)
    step_iterator = cycle(zip(steps, item_counts, strict=True))

    def run_step() -> int:
        batches, item_count = next(step_iterator)
        for token_ids, _ in batches:
            with device_config.create_autocast():
                loss = compiled_model(input_ids=token_ids, labels=token_ids.masked_fill(token_ids == 0, -100)).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return item_count

    for _ in range(3):
        run_step()
    device_config.synchronize_device()
    wait_for_turn()
    return [task.measure_rate(run_step, device_config)]


def _run_task(task: Task, connection: Connection) -> None:
    def wait_for_turn() -> None:
        connection.send(None)
        connection.recv()

    if task.is_simulated:
        torch.compiler.set_stance("force_eager")
    connection.send((_measure_peer if task.is_peer else _measure_tinychess)(task, wait_for_turn))


def _receive_message(connection: Connection, deadline: float) -> object:
    """Raise `EOFError` if the process has ended, and `TimeoutError` at the deadline."""
    if not connection.poll(max(0.0, deadline - time.monotonic())):
        raise TimeoutError
    return connection.recv()


def _run_tasks(tasks: Sequence[Task], start_time: float) -> dict[Task, list[str]]:
    """Return the cells of each task that finishes in time."""
    context = multiprocessing.get_context("spawn")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, (os.cpu_count() or 1) // len(tasks))))
    workers = {}
    results = {}
    try:
        for task in tasks:
            connection, child_connection = context.Pipe()
            process = context.Process(target=_run_task, args=(task, child_connection))
            process.start()
            child_connection.close()
            workers[task] = process, connection
        for process, connection in workers.values():
            try:
                _receive_message(connection, start_time + _PREPARATION_TIMEOUT_SECONDS)
            except (EOFError, TimeoutError):
                process.kill()
        for task, (process, connection) in workers.items():
            with suppress(EOFError, OSError):  # OSError includes TimeoutError, and a write to a killed process
                connection.send(None)
                results[task] = _receive_message(connection, start_time + _TOTAL_TIMEOUT_SECONDS)
                process.join(_EXIT_TIMEOUT_SECONDS)
            process.kill()
    finally:
        for process, _ in workers.values():
            process.kill()
    return {task: cells for task, cells in results.items() if cells}


def measure_presets(presets: Sequence[str], data: str, is_simulated: bool) -> Iterator[Row]:
    start_time = time.monotonic()
    own_tasks = {preset: Task(preset, False, data, is_simulated) for preset in presets}
    peer_tasks = {preset: Task(WORKLOADS[preset].peer_preset, True, data, is_simulated) for preset in presets}
    results = _run_tasks(list(dict.fromkeys([*own_tasks.values(), *peer_tasks.values()])), start_time)
    failure = f"{_FAILURE_PREFIX}: error or timeout"
    for preset in presets:
        *rates, difference = results.get(own_tasks[preset], [failure] * 3)
        yield *_describe_workload(preset), *rates, *results.get(peer_tasks[preset], [failure]), difference


def _describe_workload(preset: str) -> Row:
    return f"`{preset}`, {WORKLOADS[preset].unit}/s", WORKLOADS[preset].target


def measure_rows(options: argparse.Namespace) -> Iterator[Row]:
    if DEVICE.type == "cuda":
        return measure_presets(list(WORKLOADS), str(options.files[0]), is_simulated=False)
    return ((*_describe_workload(preset), *["not measured"] * 4) for preset in WORKLOADS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="real games with ratings")
    parser.add_argument("--preset", choices=WORKLOADS, action="append")
    parser.add_argument("--simulate", action="store_true", help="run tiny models on the CPU, without torch.compile")
    options = parser.parse_args()
    if not options.file.exists():
        parser.error(f"{options.file} does not exist.")
    if options.simulate == (DEVICE.type == "cuda"):
        parser.error("Give --simulate if, and only if, the machine has no CUDA device.")
    rows = list(measure_presets(options.preset or list(WORKLOADS), str(options.file), options.simulate))
    hardware = "A simulation, whose rates mean nothing" if options.simulate else torch.cuda.get_device_name()
    print(f"{hardware}; torch {torch.__version__}.\n", *format_table(COLUMNS, rows), sep="\n")
    sys.exit(any(cell.startswith(_FAILURE_PREFIX) for row in rows for cell in row))


if __name__ == "__main__":
    main()
