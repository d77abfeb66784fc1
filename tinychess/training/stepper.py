"""One training step: its micro-batches, its gradients over threads and processes, and its update.

Losses are passed around as "loss sums": a tensor of (1, loss, *components), times the batch's `loss_weight`. The sums
of several batches can be added, and dividing by the first element gives the means.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tinychess.games.mix import GameMixer, GameSample
from tinychess.kernels.parity import disable_mismatched_fast_paths, select_parity_games
from tinychess.models.objective import Batch, LossFunction, Objective, map_batch_tensors
from tinychess.training.cuda_runtime import Event
from tinychess.training.devices import DeviceConfig
from tinychess.training.fallbacks import describe_error, log_fallback
from tinychess.training.graphed_step import GraphedStep
from tinychess.training.graphs import StepGraphs
from tinychess.training.loss_scaler import LossScaler
from tinychess.training.memory import BatchSplitter, is_out_of_memory, translate_memory_errors
from tinychess.training.optimizers import Optimizers
from tinychess.training.prefetching import BatchQueue
from tinychess.training.shapes import SAMPLE_STEP_COUNT, ShapePlan
from tinychess.utils.config import require

_MAX_SMALL_MODEL_PARAMETERS = 2_000_000
_NOMINAL_LOSS_WEIGHT = 1024  # keeps a micro-batch's loss near 1, which fp16 needs
_MAX_QUEUED_STEPS = 2


class Stepper:
    def __init__(self, objective: Objective[Batch], device_config: DeviceConfig) -> None:
        device = device_config.device
        batch_settings = objective.settings.batch
        self.objective = objective.to(device)
        self.device_config = device_config
        device_config.broadcast_tensors([*objective.parameters(), *objective.buffers()])
        objective.enable_fast_paths(device_config.get_kernel_device(), device_config.precision, device_config.compile)
        if batch_settings.checkpoint_activations:
            for block in objective.get_checkpoint_blocks():
                # Reading the generator's state is not allowed during a capture, and only dropout needs it.
                preserves_rng = objective.uses_dropout or objective.settings.model.code is not None
                block.forward = partial(
                    checkpoint, block.forward, use_reentrant=False, preserve_rng_state=preserves_rng
                )
        self.optimizers = Optimizers(objective, torch.bfloat16 if device_config.precision == "bf16" else torch.float32)
        self.scaler = LossScaler(device) if device_config.precision == "fp16" else None
        self.splitter = BatchSplitter(objective.batch_layout)

        is_threaded = self._can_use_threads()
        default_count = objective.get_cpu_micro_batch_count() if is_threaded else device_config.processes
        self._micro_batch_count = batch_settings.micro_batches or min(default_count, batch_settings.games)
        require(
            self._micro_batch_count % device_config.processes == 0,
            f"batch.micro_batches ({self._micro_batch_count}) must be a multiple of the {device_config.processes} "
            "processes.",
        )
        self._worker_count = min(self._micro_batch_count, device_config.threads) if is_threaded else 1
        self._worker_pool: ThreadPoolExecutor | None = None

        # A user's loss would see the padding.
        self._pads_batches = not (device_config.is_cpu or objective.batch_layout is None or objective.custom_losses)
        self._sample_steps: list[list[Batch]] = []
        self._eager_shapes: ShapePlan | None = None
        self._queued_steps: deque[Event] = deque()
        self._graphed_step = self._create_graphed_step()
        self._forward: LossFunction = objective
        if device_config.compile and self._graphed_step is None:
            self._forward = torch.compile(objective, dynamic=True)

    def _can_use_threads(self) -> bool:
        """A small model's operations are too short to split between cores, so each core takes a micro-batch."""
        config = self.device_config
        parameter_count = sum(parameter.numel() for parameter in self.objective.model.parameters())
        is_eager_cpu_process = config.is_cpu and config.processes == 1 and not config.compile
        is_small = parameter_count < _MAX_SMALL_MODEL_PARAMETERS
        # Custom losses are often passed through a module's attributes, which another thread would overwrite.
        is_thread_safe = not self.objective.uses_dropout and self.objective.custom_losses is None
        return is_eager_cpu_process and is_small and is_thread_safe

    # Batches

    def build_batches(self, mixer: GameMixer, step: int) -> list[Batch]:
        """Return this process's micro-batches of `step`."""
        config = self.device_config
        sample = mixer.sample_games(step)
        length_order = np.argsort(sample.games.lengths, kind="stable")
        # Every bucket would be padded to the size of the longest.
        if self.objective.settings.batch.length_buckets and not self._pads_batches:
            game_groups = np.array_split(length_order, self._micro_batch_count)
        else:
            game_groups = [length_order[index :: self._micro_batch_count] for index in range(self._micro_batch_count)]
        batches = []
        for index in range(config.rank, self._micro_batch_count, config.processes):
            rng = np.random.default_rng([mixer.seed, step, index + 1])
            batches.append(self.objective.build_batch(sample.take(game_groups[index]), rng))
        return batches

    @contextmanager
    def prefetch_batches(self, mixer: GameMixer, first_step: int) -> Iterator[Iterator[list[Batch]]]:
        """Verify the fast paths, start the threads, and yield an iterator over each step's micro-batches."""
        config = self.device_config
        if any(fast_path.is_enabled for fast_path in self.objective.fast_paths):
            self._verify_fast_paths(mixer.sample_games(first_step))
        thread_count = config.count_prefetch_threads()
        depth = thread_count + 1 if config.is_cpu else max(thread_count + 1, SAMPLE_STEP_COUNT)
        build_batches = partial(self.build_batches, mixer)
        with self._start_workers(), BatchQueue(build_batches, first_step, thread_count, depth) as queue:
            try:
                if not config.is_cpu:
                    self._prepare_device(queue.peek_steps(), mixer.games_per_step // self._micro_batch_count)
                yield queue
            finally:
                self.release_memory()

    @contextmanager
    def _start_workers(self) -> Iterator[None]:
        previous_count = torch.get_num_threads()
        config = self.device_config
        torch.set_num_threads(max(1, config.threads // self._worker_count) if config.is_cpu else 1)
        # Saturated gates give denormal gradients, which are slow. Each thread has its own copy of this setting.
        torch.set_flush_denormal(True)
        self._worker_pool = ThreadPoolExecutor(
            max(1, self._worker_count - 1), initializer=torch.set_flush_denormal, initargs=(True,)
        )
        try:
            with self._worker_pool:
                yield
        finally:
            self._worker_pool = None
            torch.set_num_threads(previous_count)
            torch.set_flush_denormal(False)

    def _verify_fast_paths(self, sample: GameSample) -> None:
        objective = self.objective
        precision = self.device_config.precision
        game_indices = select_parity_games(sample.games.lengths)
        batch = self._move_batch(objective.build_batch(sample.take(game_indices), np.random.default_rng(0)))
        disable_mismatched_fast_paths(
            objective, objective.fast_paths, lambda: objective.compute_loss(batch).loss, precision
        )
        if objective.custom_losses and objective.exposes_outputs:
            short_batch = objective.build_batch(sample.take(game_indices[:1]), np.random.default_rng(1))
            batches = [self._move_batch(short_batch), batch]
            sum_terms = partial(objective.custom_losses.sum_pass_terms, objective, batches)
            disable_mismatched_fast_paths(objective, objective.traced_paths, sum_terms, precision)

    # Memory, shapes and graphs

    @property
    def uses_graphs(self) -> bool:
        return self._graphed_step is not None

    @property
    def is_compiled(self) -> bool:
        if self._graphed_step is None:
            return self._forward is not self.objective
        return self._graphed_step.compiled_forward is not None

    def _create_graphed_step(self) -> GraphedStep | None:
        objective = self.objective
        runtime = self.device_config.runtime
        # A graph would not repeat the Python code of a user's optimizer.
        if runtime is None or not self._pads_batches or objective.hooks.build_optimizer:
            return None
        graphs = StepGraphs(runtime, self.optimizers.parameters, 2 + len(objective.loss_names), self._update_parameters)
        return GraphedStep(graphs, objective, self.scaler, self._compute_gradients, self._list_sample_steps)

    def _list_sample_steps(self) -> list[list[Batch]]:
        return [self.splitter.split_batches(batches) for batches in self._sample_steps]

    def _run_trial_pass(self, batch: Batch) -> None:
        self._compute_loss(self.objective, batch)[0].backward()
        self.objective.zero_grad()

    def _prepare_device(self, sample_steps: list[list[Batch]], micro_batch_game_count: int) -> None:
        self._sample_steps = sample_steps
        if runtime := self.device_config.runtime:
            batch = sample_steps[0][0]
            self.splitter.plan_part_count(runtime, self.objective, batch, micro_batch_game_count, self._run_trial_pass)
        self.capture_graphs(should_compile=self.device_config.compile)

    def capture_graphs(self, *, should_compile: bool) -> None:
        """Capture and verify the step, if it uses graphs. Call it between steps."""
        if self._graphed_step is None:
            return
        self.release_memory()
        self._graphed_step.compiled_forward = None
        if should_compile:
            torch.compiler.reset()  # dynamo limits the number of shapes in a process, which may train many models
            self._graphed_step.compiled_forward = torch.compile(self.objective, dynamic=False)
        self.splitter.run_with_recovery(lambda _: self._replay_graphs([]), self._sample_steps[0], self.release_memory)

    def release_memory(self) -> None:
        """Free all that a later step can allocate again."""
        self._eager_shapes = None
        self._queued_steps.clear()
        if self._graphed_step is not None:
            self._graphed_step.release_graphs()
        elif self.device_config.runtime:
            self.device_config.runtime.release_memory()

    def _pad_eager_batches(self, batches: list[Batch]) -> list[Batch]:
        """MPS builds a graph for each new shape. Eager CUDA gains nothing from padding."""
        layout = self.objective.batch_layout
        if layout is None or self.device_config.runtime or not (self._pads_batches and self._sample_steps):
            return batches
        self._eager_shapes = self._eager_shapes or ShapePlan(layout, self._list_sample_steps())
        return list(map(self._eager_shapes.pad_batch, batches))

    # Gradients

    def _move_batch(self, batch: Batch) -> Batch:
        return map_batch_tensors(batch, self.device_config.copy_to_device)

    def _compute_loss(self, forward: LossFunction, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss to differentiate, which is proportional to the batch's weight, and the loss sums."""
        batch = self._move_batch(batch)
        with self.device_config.create_autocast():
            loss, components = forward(batch)
        sums = torch.cat([torch.stack([torch.ones_like(loss), loss.detach()]), components]) * batch.loss_weight
        loss = loss * (batch.loss_weight / _NOMINAL_LOSS_WEIGHT)
        return loss if self.scaler is None else loss * self.scaler.scale, sums

    def _compute_gradients(self, forward: LossFunction, batch: Batch) -> tuple[Sequence[Tensor], Tensor]:
        loss, sums = self._compute_loss(forward, batch)
        return torch.autograd.grad(loss, self.optimizers.parameters, materialize_grads=True), sums

    def _accumulate_in_threads(self, pool: ThreadPoolExecutor, batches: list[Batch]) -> Tensor:
        compute_gradients = partial(self._compute_gradients, self._forward)
        local_count = len(batches) // self._worker_count  # the calling thread is one of the workers
        pool_results = pool.map(compute_gradients, batches[local_count:])
        (total_gradients, total_sums), *local_results = map(compute_gradients, batches[:local_count])
        for gradients, sums in chain(local_results, pool_results):
            torch._foreach_add_(tuple(total_gradients), tuple(gradients))
            total_sums = total_sums + sums
        for parameter, gradient in zip(self.optimizers.parameters, total_gradients, strict=True):
            parameter.grad = gradient.contiguous()
        return total_sums

    def _accumulate_sequentially(self, batches: list[Batch]) -> Tensor:
        batch_sums = []
        for batch in self._pad_eager_batches(batches):
            loss, sums = self._compute_loss(self._forward, batch)
            loss.backward()
            batch_sums.append(sums)
        for parameter in self.optimizers.parameters:
            if parameter.grad is None and parameter.requires_grad:  # such as an expert that no token chose
                parameter.grad = torch.zeros_like(parameter)
        return torch.stack(batch_sums).sum(0)

    def _replay_graphs(self, batches: list[Batch]) -> Tensor | None:
        sums = self._graphed_step.accumulate_gradients(batches) if self._graphed_step else None
        if sums is None:
            self._graphed_step = None
        return sums

    def _accumulate_gradients(self, batches: list[Batch]) -> Tensor:
        """Return this process's loss sums. It can be repeated after an error."""
        if (sums := self._replay_graphs(batches)) is not None:
            return sums
        self.objective.zero_grad()
        if self._worker_count > 1 and self._worker_pool is not None:
            return self._accumulate_in_threads(self._worker_pool, batches)
        try:
            return self._accumulate_sequentially(batches)
        except Exception as error:  # a compiler can raise an exception of any type
            if is_out_of_memory(error) or not self.is_compiled:
                raise
            log_fallback("torch.compile", describe_error(error))
        self._forward = self.objective
        return self._accumulate_gradients(batches)

    # Steps

    def _update_parameters(self, sums: Tensor, rate_factor: float | Tensor) -> None:
        self.optimizers.update_parameters(rate_factor, _NOMINAL_LOSS_WEIGHT / sums[0], self.scaler)

    def _limit_queued_steps(self) -> None:
        """Let the host run a little ahead: the device never idles, and the trainer's clock still measures it."""
        if self.device_config.runtime is None:
            self.device_config.synchronize_device()
            return
        self._queued_steps.append(self.device_config.runtime.record_event())
        if len(self._queued_steps) > _MAX_QUEUED_STEPS:
            self._queued_steps.popleft().synchronize()

    def run_step(self, batches: list[Batch], rate_factor: float) -> Tensor:
        """Train on one step's micro-batches. Return their loss sums on the device, without waiting for it.

        The processes communicate only once all have their gradients, so each can split its batches on its own.
        """
        config = self.device_config
        sums = self.splitter.run_with_recovery(self._accumulate_gradients, batches, self.release_memory)
        sums = config.sum_over_processes(sums)
        with translate_memory_errors("the optimizer's update"):
            if self._graphed_step is None:
                config.sum_gradients([each.grad for each in self.optimizers.parameters if each.grad is not None])
                self._update_parameters(sums, rate_factor)
            else:
                config.sum_gradients(self._graphed_step.graphs.gradients)
                sums = sums.clone()
                self._graphed_step.graphs.apply_gradients(rate_factor)
        self._limit_queued_steps()
        return sums

    def get_gradient_norm(self) -> Tensor:
        """Return the latest update's gradient norm before clipping, on the device, without waiting for it."""
        return self.optimizers.gradient_norm.clone()

    def _sum_losses(self, batches: list[Batch]) -> Tensor:
        padded_batches = self._pad_eager_batches(batches)
        return torch.stack([self._compute_loss(self.objective, batch)[1] for batch in padded_batches]).sum(0)

    @torch.no_grad()
    def measure_losses(self, batches: list[Batch]) -> Tensor:
        """Return the loss sums, without dropout or an update."""
        self.objective.eval()
        sums = self.splitter.run_with_recovery(self._sum_losses, batches, self.release_memory)
        self.objective.train()
        return self.device_config.sum_over_processes(sums)
