"""Choosing a device on machines whose NVIDIA GPU torch cannot use."""

import subprocess
import sys
import threading

import pytest
import torch

from efficientdet import InputError
from efficientdet.common import device as devices
from efficientdet.common.console import log, warn_once
from efficientdet.common.nvidia import NvidiaGpu, runs_on


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(log, "warning", lambda template, *values: messages.append(template % values))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cached = warn_once, devices._undetected_gpu_problem
    for function in cached:
        function.cache_clear()
    yield messages
    for function in cached:
        function.cache_clear()


@pytest.fixture
def driver_reports(monkeypatch, tmp_path):
    """Installs an nvidia-smi that prints a text, on a machine where torch finds no GPU."""
    if sys.platform == "win32":
        pytest.skip("needs a shell script")

    def install(text):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(devices, "accelerator", lambda: None)

    return install


def test_a_cpu_only_torch_gets_one_warning_with_the_install_command(driver_reports, warnings, monkeypatch):
    driver_reports("NVIDIA GeForce RTX 4070, 8.9, 581.15")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert devices.choose_device("cpu") == devices.CPU and not warnings
    assert devices.choose_device() == devices.choose_device() == devices.CPU
    (message,) = warnings
    assert "RTX 4070" in message and "without CUDA" in message and "pip install" in message and "/cu130" in message
    with pytest.raises(InputError, match="pip install"):
        devices.choose_device("cuda")


@pytest.mark.parametrize(("text", "visible"), [("No devices were found", None), ("Tesla T4, 7.5, 580.1", "")])
def test_no_gpu_or_a_hidden_one_gets_no_warning(driver_reports, warnings, monkeypatch, text, visible):
    driver_reports(text)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.choose_device() == devices.CPU and not warnings


def test_a_gpu_that_is_too_old_for_torch_is_not_used(warnings, monkeypatch):
    capabilities = [(6, 1)]
    monkeypatch.setattr(devices, "accelerator", lambda: "cuda")
    monkeypatch.setattr(devices, "accelerator_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "GTX 1080")
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    assert devices.choose_device() == devices.CPU
    assert "compute capability 6.1" in warnings[0] and "/cu126" in warnings[0]
    capabilities.append((8, 6))
    assert devices.choose_device("cuda:1") == torch.device("cuda:1")
    with pytest.raises(InputError, match="no code for cuda:0"):
        devices.choose_device()


@pytest.mark.parametrize(
    ("capability", "runs"), [((7, 0), False), ((7, 5), True), ((8, 9), True), ((10, 0), False), ((13, 0), True)]
)
def test_machine_code_runs_within_its_major_version_and_ptx_on_later_gpus(capability, runs):
    assert runs_on(["sm_75", "sm_86", "sm_90a", "compute_120"], capability) == runs


@pytest.mark.parametrize(
    ("capability", "driver", "build", "needs_driver"),
    [((8, 6), 581, "cu130", False), ((8, 6), 560, "cu126", False), ((7, 0), 581, "cu126", False),
     ((8, 6), 510, "cu126", True), ((12, 0), 572, "cu130", True)],
)  # fmt: skip
def test_the_advice_fits_the_gpu_and_its_driver(capability, driver, build, needs_driver):
    advice = NvidiaGpu("GPU", capability, driver).install_advice()
    assert advice.endswith(build) and ("update the NVIDIA driver" in advice) == needs_driver


@pytest.mark.parametrize("name", ["cpu", "cuda", "mps", "xpu"])
def test_fused_optimizers_are_used_where_torch_has_them(name):
    from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

    assert devices.supports_fused_optimizer(torch.device(name)) == (name in _get_fused_kernels_supported_devices())


@pytest.mark.parametrize("variable", ["ATEN_CPU_CAPABILITY=avx2", "ONEDNN_MAX_CPU_ISA=AVX2"])
def test_a_cpu_that_is_restricted_to_avx2_does_not_emulate_bf16(variable, monkeypatch):
    if not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("needs a CPU with AVX-512 bf16 instructions")
    monkeypatch.setenv(*variable.split("="))
    code = "from efficientdet.common.device import *; print(fastest_precision(CPU, cpu_kernels=True))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "fp32"


def test_tf32_stays_off_until_the_last_thread_has_left():
    gpu = torch.device("cuda")
    inside, may_leave = threading.Event(), threading.Event()

    def predict():
        with devices.true_fp32(gpu):
            inside.set()
            may_leave.wait()

    thread = threading.Thread(target=predict, daemon=True)
    with devices.true_fp32(gpu):
        thread.start()
        inside.wait()
    during = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    may_leave.set()
    thread.join()
    assert during == ("ieee", "ieee")
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == (True, False)  # torch's defaults
