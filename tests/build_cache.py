"""What is slow to make is made once, in build/tests, for all workers and for `make test` and `make test-slow`."""

import hashlib
import shutil
from functools import cache
from importlib import metadata

from filelock import FileLock

from tests.support import ROOT

FOLDER = ROOT / "build" / "tests"


@cache
def _code_digest():
    sources = [file for file in (ROOT / "efficientdet").rglob("*") if file.suffix in (".py", ".cpp", ".h")]
    code = [file.read_bytes() for file in (*sorted(sources), ROOT / "tests" / "conftest.py")]
    return hashlib.sha256(repr((code, metadata.version("torch"), metadata.version("timm"))).encode()).hexdigest()[:16]


def built_once(name, build):
    """Return the folder `name`, which `build(folder)` has filled with this version of the code."""
    folder = FOLDER / _code_digest() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    marker = folder.with_suffix(".done")
    with FileLock(folder.with_suffix(".lock")):
        if not marker.exists():
            if folder.exists():  # An earlier attempt was interrupted.
                shutil.rmtree(folder)
            folder.mkdir()
            build(folder)
            marker.touch()
    return folder


def share_kernels(cache_folder):
    """Link the compiled kernels into `cache_folder`. The name of a library depends on its sources."""
    (FOLDER / "kernels").mkdir(parents=True, exist_ok=True)
    (cache_folder / "kernels").symlink_to(FOLDER / "kernels")
