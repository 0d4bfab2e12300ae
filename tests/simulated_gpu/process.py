"""The process that has the simulated GPU. The simulation cannot be undone, so it never runs in pytest's own process.

This module must not import torch at the top, because the driver has to be loaded first.
"""

import ctypes
import multiprocessing
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def start(folder, compiler):
    """Return an executor whose one process has the simulated GPU. `compiler` builds the driver in `folder`."""
    driver = folder / "driver.so"
    source = Path(__file__).with_name("driver.c")
    subprocess.run([compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", driver], check=True)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialize, (driver,))


def _initialize(driver):
    library = ctypes.CDLL(str(driver), ctypes.RTLD_GLOBAL)
    from tests.simulated_gpu import device

    device.install(library)
