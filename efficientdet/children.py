"""Starting one of this package's modules as a process that imports just what this one does."""

import os
import signal
import sys
from pathlib import Path

# `python -m` would look in the working folder first, where another project's `efficientdet` or `utils` may lie.
_RUN = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def module_command(module: str, *arguments: object) -> list[str]:
    """Run it with `import_path` in its environment."""
    return [sys.executable, "-c", _RUN, module, *map(str, arguments)]


def import_path() -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[1])])}


def how_it_ended(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
