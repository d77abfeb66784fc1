"""The device, precision and processes of a run. None of these is part of a recipe, so a run can change machines."""

import ctypes
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, distributed

from tinychess.models.registry import get_family
from tinychess.training.cuda_runtime import CudaRuntime
from tinychess.training.fallbacks import describe_error
from tinychess.utils.config import build_unknown_name_error, require

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Below this size MPS is bound by its launches, and the CPU has kernels. No measurement on a Mac supports the value.
_MIN_MPS_PARAMETER_COUNT = 10_000_000
_MIN_PREFETCH_THREADS = 2  # torch counts Colab's two hyperthreads as one core
_MAX_PREFETCH_THREADS = 12
# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    device: torch.device
    precision: str
    compile: bool
    threads: int
    rank: int = 0
    processes: int = 1
    runtime: CudaRuntime | None = None  # set on CUDA

    def get_kernel_device(self) -> torch.device:
        """Return the device for which to choose the code. It differs from `device` only if `runtime` is simulated."""
        return self.device if self.runtime is None else self.runtime.device

    @property
    def is_cpu(self) -> bool:
        return self.get_kernel_device().type == "cpu"

    @property
    def is_main_process(self) -> bool:
        """Only this process writes files, scores the model and reports progress."""
        return self.rank == 0

    def get_device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else str(self.device)

    def create_autocast(self) -> torch.autocast:
        if self.precision == "fp32":
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.device.type, PRECISIONS[self.precision])

    def count_prefetch_threads(self) -> int:
        """On a GPU every core builds batches, since the main thread mostly sleeps."""
        return 1 if self.is_cpu else min(_MAX_PREFETCH_THREADS, max(_MIN_PREFETCH_THREADS, self.threads))

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        """Only a copy from pinned memory may be asynchronous: the source of any other could be freed before it."""
        if self.device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def synchronize_device(self) -> None:
        """Wait until the device has finished its queue."""
        if self.runtime is not None:
            self.runtime.record_event().synchronize()
        elif self.device.type == "mps":
            torch.mps.synchronize()

    def synchronize_processes(self) -> None:
        if self.processes > 1:
            distributed.barrier()

    def sum_over_processes(self, values: Tensor) -> Tensor:
        """It overwrites `values`."""
        if self.processes > 1:
            distributed.all_reduce(values)
        return values

    def sum_gradients(self, gradients: Sequence[Tensor]) -> None:
        """Sum each tensor over the processes, in place."""
        if self.processes > 1:
            for work in [distributed.all_reduce(gradient, async_op=True) for gradient in gradients]:
                work.wait()

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Give every process the values of the main one."""
        if self.processes > 1:
            for tensor in tensors:
                distributed.broadcast(tensor.data, 0)

    def compute_process_maxima(self, *values: float) -> list[float]:
        """Each process has its own clock and signals, and all must take the same decisions."""
        if self.processes == 1:
            return list(values)
        maxima = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(maxima, distributed.ReduceOp.MAX)
        return maxima.tolist()


def _has_cpu_bf16() -> bool:
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    # ATEN_CPU_CAPABILITY can disable them.
    return has_instructions and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _retain_freed_memory() -> None:
    # glibc returns each large tensor to the kernel, and faulting its pages in again can cost a third of a step.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_TOP_PAD, 64 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def _get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


@cache
def _can_run_on_cuda() -> bool:
    """torch also reports a GPU as available if its build has no kernels for it, or if the GPU has no free memory."""
    index = min(_get_local_rank(), torch.cuda.device_count() - 1)
    try:
        torch.ones(1, device=torch.device("cuda", index)).add(1).item()
    except RuntimeError as error:
        cause = describe_error(error)
        logging.getLogger(__name__).warning("Using the CPU, because torch cannot run on cuda:%d: %s.", index, cause)
        return False
    return True


def _choose_device_type(availability: dict[str, bool], parameter_count: int) -> str:
    if availability["cuda"] and _can_run_on_cuda():
        return "cuda"
    return "mps" if availability["mps"] and parameter_count >= _MIN_MPS_PARAMETER_COUNT else "cpu"


def select_device(name: str = "auto", parameter_count: int = 0) -> torch.device:
    """`auto` depends on the model's `parameter_count`. The default stands for a model under the challenge's cap."""
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = _choose_device_type(availability, parameter_count)
    device_type, _, index_text = name.partition(":")
    if device_type not in availability or not (index_text or "0").isdigit():
        raise build_unknown_name_error("device", name, [*availability, "auto"])
    require(availability[device_type], f"This machine has no {device_type} device that torch can use.")
    if device_type != "cuda":
        return torch.device(device_type)
    index = int(index_text or _get_local_rank())
    device_count = torch.cuda.device_count()
    require(index < device_count, f"There is no cuda:{index}: the number of CUDA devices is {device_count}.")
    return torch.device(device_type, index)


def _select_precision(device: torch.device, family_name: str) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    if device.type == "cpu" and not get_family(family_name).prefers_fp32_on_cpu and _has_cpu_bf16():
        return "bf16"
    return "fp32"


def limit_device_memory(name: str, share: float) -> None:
    """Limit this process to `share` of a CUDA device's memory, so that it cannot take that of the device's others."""
    device = select_device(name)
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(share, device)


def count_process_cores(device: torch.device) -> int:
    """`torchrun` sets OMP_NUM_THREADS=1, so on GPUs its processes divide the machine's cores among themselves."""
    local_process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else 1
    if device.type == "cpu" or local_process_count == 1:
        return torch.get_num_threads()
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, core_count // local_process_count)


def configure_device(
    family_name: str, device: str = "auto", precision: str = "auto", compile: bool = False, parameter_count: int = 0
) -> DeviceConfig:
    """Resolve `auto` to the fastest choice. Under `torchrun`, also join the process group."""
    if precision not in (*PRECISIONS, "auto"):
        raise build_unknown_name_error("precision", precision, [*PRECISIONS, "auto"])
    selected_device = select_device(device, parameter_count)
    process_count = int(os.environ.get("WORLD_SIZE", 1))
    if selected_device.type == "cuda":
        torch.cuda.set_device(selected_device)
        # A 16-bit run gains nothing from tf32, whose rounding could make its scorer reject the fast inference engine.
        torch.set_float32_matmul_precision("high" if precision == "fp32" else "highest")
    if process_count > 1 and not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if selected_device.type == "cuda" else "gloo")
    _retain_freed_memory()
    return DeviceConfig(
        device=selected_device,
        precision=_select_precision(selected_device, family_name) if precision == "auto" else precision,
        compile=compile,
        threads=count_process_cores(selected_device),
        rank=int(os.environ.get("RANK", 0)) if process_count > 1 else 0,
        processes=process_count,
        runtime=CudaRuntime(selected_device) if selected_device.type == "cuda" else None,
    )
