"""Fetching a file into the cache: whole, verified, once a machine, and never waiting long for a silent server."""

import hashlib
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from efficientdet.common.console import Progress, log
from efficientdet.common.files import atomic_write, write_text
from efficientdet.errors import InputError

STALL_SECONDS = 30.0
ATTEMPTS = 3  # at a download that breaks off
LARGEST_BYTES = 2**30  # D7x has 0.3 GB
_CHUNK_BYTES = 2**20

Answer = TypeVar("Answer")


class DownloadError(InputError):
    """Published weights that cannot be had now."""


class _BrokeOff(DownloadError):
    """A failure that another attempt may not meet."""


def call_with_timeout(seconds: float, ask: Callable[[], Answer]) -> Answer:
    """A socket's timeout covers neither the name lookup nor the sum over a host's addresses. This covers both."""
    answer: Future[Answer] = Future()

    def work() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([answer], seconds).done:
        raise TimeoutError(f"no answer in {seconds:g} seconds")
    return answer.result()


def has_hash(path: Path, sha256_start: str) -> bool:
    if not path.is_file():
        return False
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest().startswith(sha256_start)


def download(url: str, path: Path, sha256_start: str, answer_seconds: float) -> None:
    """Make sure that `path` holds the file. Processes that wait for another's download share its outcome."""
    last_failure = path.with_name(f".{path.name}.failed")
    try:
        if has_hash(path, sha256_start):
            return
        seen = _text_of(last_failure)
        with _turn_to_download(path):
            if has_hash(path, sha256_start):
                return
            if (failure := _text_of(last_failure)) not in (seen, ""):
                raise DownloadError(failure.partition("\n")[2])
            for stale in (path, last_failure, *_partial_files(path)):
                stale.unlink(missing_ok=True)
            try:
                _fetch_with_retries(url, path, sha256_start, answer_seconds)
            except DownloadError as error:
                write_text(last_failure, f"{time.time_ns()}\n{error}")
                raise
    except OSError as error:
        raise DownloadError(f"cannot use {path.parent}: {error.strerror}") from error


def _turn_to_download(path: Path) -> AbstractContextManager[object]:
    """Shows the other process's progress meanwhile, as this may be the only one whose messages are seen."""
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=1)
    with suppress(Timeout):
        return lock.acquire()
    log.info("Waiting for another process to download %s.", path.name)
    with Progress(path.name, None, "bytes") as progress:
        shown = 0
        while True:
            with suppress(Timeout):
                return lock.acquire()
            with suppress(FileNotFoundError):  # it has just ended
                received = sum(partial.stat().st_size for partial in _partial_files(path))
                progress.advance(max(received - shown, 0))
                shown = max(received, shown)


def _partial_files(path: Path) -> list[Path]:
    return list(path.parent.glob(f".{path.name}.*.partial"))


def _text_of(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except FileNotFoundError:
        return ""


def _fetch_with_retries(url: str, path: Path, sha256_start: str, answer_seconds: float) -> None:
    for _ in range(ATTEMPTS - 1):
        try:
            return _fetch(url, path, sha256_start, answer_seconds)
        except _BrokeOff as error:
            log.info("Trying again, as %s.", error)
    return _fetch(url, path, sha256_start, answer_seconds)


def _fetch(url: str, path: Path, sha256_start: str, answer_seconds: float) -> None:
    try:
        response = call_with_timeout(answer_seconds, lambda: urllib.request.urlopen(url, timeout=STALL_SECONDS))
    except urllib.error.HTTPError as error:
        error.close()
        raise DownloadError(f"the server answered HTTP {error.code}") from error
    except (OSError, HTTPException, ValueError) as error:
        raise DownloadError(f"cannot reach the server: {getattr(error, 'reason', error)}") from error
    length = response.headers.get("Content-Length", "")
    total, received, digest = int(length) if length.isdecimal() else None, 0, hashlib.sha256()
    log.info("Downloading %s to %s", url, path.parent)
    with response, atomic_write(path) as file, Progress(path.name, total, "bytes") as progress:
        while chunk := _next_chunk(response.read1):
            received += len(chunk)
            if max(received, total or 0) > LARGEST_BYTES:
                raise DownloadError(f"the server sends over {LARGEST_BYTES:,} bytes, so it is not the published file")
            file.write(chunk)
            digest.update(chunk)
            progress.advance(len(chunk))
        if total is not None and received < total:
            raise _BrokeOff(f"the download was cut off after {received:,} of {total:,} bytes")
        if not digest.hexdigest().startswith(sha256_start):
            found = digest.hexdigest()[: len(sha256_start)]
            raise DownloadError(f"the download's SHA-256 hash starts with {found}, not {sha256_start}")


def _next_chunk(read: Callable[[int], bytes]) -> bytes:
    try:
        return read(_CHUNK_BYTES)
    except TimeoutError as error:
        raise DownloadError(f"the download stalled for {STALL_SECONDS:g} seconds") from error
    except (OSError, HTTPException) as error:
        raise _BrokeOff(f"the download was cut off: {error}") from error
