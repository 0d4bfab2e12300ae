import shutil
import sys

import pytest
import torch

from tests.simulated_gpu import process


@pytest.fixture(scope="session")
def on_gpu(tmp_path_factory):
    """Calls `function(*args, **named)` in the process with the simulated GPU, and returns the result."""
    if sys.platform != "linux":
        pytest.skip("the simulated GPU needs Linux's dynamic linker")
    if torch.version.cuda is None:
        pytest.skip("the simulated GPU needs a CUDA build of torch")
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        pytest.skip("the simulated GPU needs a newer torch")
    if (compiler := shutil.which("cc") or shutil.which("gcc")) is None:
        pytest.skip("the simulated GPU needs a C compiler")
    with process.start(tmp_path_factory.mktemp("driver"), compiler) as executor:
        yield lambda function, *args, **named: executor.submit(function, *args, **named).result()
