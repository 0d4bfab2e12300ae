"""Finding an NVIDIA GPU that torch cannot use, and the build of torch that can."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

# CUDA 13 dropped the GPUs before Turing, and needs a newer driver. CUDA 12.6 does not know the GPUs after Hopper.
_CUDA_13_MIN_CAPABILITY = (7, 5)
_CUDA_13_MIN_DRIVER = 580
_CUDA_12_MIN_CAPABILITY = (5, 0)
_CUDA_12_MAX_CAPABILITY = (9, 0)
_CUDA_12_MIN_DRIVER = 528
_INSTALL = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/"


class NvidiaGpu(NamedTuple):
    """A GPU, with its compute capability and the major version of its driver."""

    name: str
    capability: tuple[int, int]
    driver: int = _CUDA_13_MIN_DRIVER

    def install_advice(self) -> str:
        """Return what to install so that torch can use this GPU."""
        if self.capability < _CUDA_12_MIN_CAPABILITY:
            return "No supported version of torch runs on it."
        fits_cuda_13 = self.capability >= _CUDA_13_MIN_CAPABILITY and self.driver >= _CUDA_13_MIN_DRIVER
        if fits_cuda_13 or self.capability > _CUDA_12_MAX_CAPABILITY:
            build, min_driver = "cu130", _CUDA_13_MIN_DRIVER
        else:
            build, min_driver = "cu126", _CUDA_12_MIN_DRIVER
        update = f"update the NVIDIA driver to version {min_driver} or later, and " if self.driver < min_driver else ""
        return f"To use it, {update}run: {_INSTALL}{build}"


def find_gpu() -> NvidiaGpu | None:
    """Return the first GPU that the driver reports, or None if there is none or the user has hidden the GPUs."""
    program = shutil.which("nvidia-smi")
    if program is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    command = [program, "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):  # Without a working driver, no build of torch would help.
        return None
    match = re.match(r"(.+), (\d+)\.(\d+), (\d+)", output.decode(errors="replace"))
    return NvidiaGpu(match[1], (int(match[2]), int(match[3])), int(match[4])) if match else None


def runs_on(architectures: Sequence[str], capability: tuple[int, int]) -> bool:
    """Return whether code for `architectures`, such as `sm_86` or `compute_120`, runs on a GPU of `capability`."""
    # Machine code runs only within its major version. The driver can compile PTX for any later GPU.
    return any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    )
