"""The choice of a device and of the number of batch-building threads, with torch's answers replaced."""

import os
from types import SimpleNamespace

import pytest
import torch

from tinychess.training import devices
from tinychess.training.devices import DeviceConfig, count_process_cores, select_device


@pytest.fixture
def set_available_devices(monkeypatch):
    def set_devices(*device_types):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in device_types)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int("cuda" in device_types))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in device_types)

    devices._can_run_on_cuda.cache_clear()
    yield set_devices
    devices._can_run_on_cuda.cache_clear()


def test_auto_takes_mps_only_for_a_large_model(set_available_devices):
    set_available_devices("mps")
    assert [select_device("auto", count).type for count in (0, 1_000_000, 91_000_000)] == ["cpu", "cpu", "mps"]
    assert select_device("mps").type == "mps"


def test_auto_takes_a_gpu_that_runs_a_kernel(set_available_devices, monkeypatch):
    set_available_devices("cuda")
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    assert select_device() == torch.device("cuda", 0)


def test_auto_skips_a_gpu_for_which_torch_has_no_kernels(set_available_devices, monkeypatch, caplog):
    def raise_cuda_error(size, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nA second line.")

    set_available_devices("cuda")
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    assert [select_device().type for _ in range(2)] == ["cpu", "cpu"]
    (message,) = caplog.messages
    assert message.endswith("on the device.")


def test_torchrun_processes_on_gpus_divide_the_cores(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(24), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 24)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert count_process_cores(torch.device("cuda", 0)) == 6
    assert count_process_cores(torch.device("cpu")) == 1


def test_copy_to_mps_is_synchronous():
    device_config = DeviceConfig(device=torch.device("mps"), precision="fp32", compile=False, threads=1)
    tensor = SimpleNamespace(is_cpu=True, to=lambda device, non_blocking=False: non_blocking)
    assert device_config.copy_to_device(tensor) is False
