"""Compiling the C++ sources into one shared library, which is kept in the cache folder."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

from efficientdet.common.files import default_cache_dir

SOURCES = Path(__file__).parent
_FLAGS = (
    "-O3",
    "-std=c++17",
    "-march=native",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fopenmp",
    "-shared",
    "-fPIC",
    "-Wno-psabi",
)
_COMPILER_ADVICE = "Install g++, or set CXX to a C++ compiler."


class BuildError(Exception):
    """The library cannot be built or loaded. The message names the cause and the fix."""


def load_library() -> ctypes.CDLL:
    """Load the library. It is compiled first if it is missing or damaged.

    Raises:
        BuildError: There is no working compiler, or the cache folder cannot be used.
    """
    compiler = _compiler()
    library = default_cache_dir() / "kernels" / f"{_build_id(compiler)}.so"
    try:
        if not _is_intact(library):
            library.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(library.with_suffix(".lock")):
                if not _is_intact(library):  # Another process may have built it in the meantime.
                    _compile(compiler, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(
            f"{library.parent} cannot be used ({error.strerror or error}). Set EFFICIENTDET_CACHE to a folder in which "
            "you can write and run files."
        ) from error


def _compiler() -> list[str]:
    command = os.environ.get("CXX", "")
    try:
        compiler = shlex.split(command) or ["g++"]
    except ValueError as error:
        raise BuildError(f"CXX={command!r} is not a valid command ({error}). Correct it or unset it.") from error
    if shutil.which(compiler[0]) is None:
        raise BuildError(f"{compiler[0]} was not found. {_COMPILER_ADVICE}")
    return compiler


def _build_id(compiler: list[str]) -> str:
    # Machines may share a home folder, so the file name depends on the CPU's instruction sets.
    features = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags")]
    code = [file.read_bytes() for file in sorted(SOURCES.iterdir()) if file.suffix in (".cpp", ".h")]
    return hashlib.sha256(repr((code, compiler, _FLAGS, features[:1], platform.libc_ver())).encode()).hexdigest()[:16]


def _checksum(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


def _is_intact(library: Path) -> bool:
    """Loading a damaged library kills the process with a signal, so it must be checked before."""
    checksum_file = library.with_suffix(".sha256")
    return library.exists() and checksum_file.exists() and checksum_file.read_bytes() == _checksum(library)


def _compile(compiler: list[str], library: Path) -> None:
    partial = library.with_suffix(".partial")
    partial.write_bytes(b"")  # If the folder is read-only, the error is then not blamed on the compiler.
    command = [*compiler, *_FLAGS, *map(str, sorted(SOURCES.glob("*.cpp"))), "-o", str(partial)]
    try:
        try:
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise BuildError(f"{compiler[0]} cannot be run ({error.strerror}). {_COMPILER_ADVICE}") from error
        if result.returncode or not (partial.exists() and partial.stat().st_size):
            reason = result.stderr.strip()[-300:] or "it wrote no library"
            raise BuildError(f"{compiler[0]} failed ({reason}). {_COMPILER_ADVICE}")
        library.with_suffix(".sha256").write_bytes(_checksum(partial))
        partial.replace(library)
    finally:
        partial.unlink(missing_ok=True)
