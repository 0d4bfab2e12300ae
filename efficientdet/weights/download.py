"""Downloading a file into the cache, once per machine, with a hash check, timeouts and retries.

`torch.hub.download_url_to_file` is not used, because it has no timeout, no size limit and no lock.
"""

import hashlib
import string
import threading
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urljoin, urlsplit

from filelock import FileLock, Timeout

from efficientdet.common.console import Progress, log
from efficientdet.common.files import atomic_write, write_text
from efficientdet.weights.retry import DownloadError, TransientError, http_error, with_retries

READ_TIMEOUT = 30.0  # seconds without any data
MAX_REDIRECTS = 10
MAX_BYTES = 2**30  # The largest file, D7x, has 0.3 GB.
_CHUNK_BYTES = 2**20
_REDIRECT_CODES = (301, 302, 303, 307, 308)

T = TypeVar("T")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Makes urllib raise HTTPError for a redirect, so that `_open_url` can give each request its own time limit."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def download(url: str, path: Path, hash_prefix: str, connect_timeout: float) -> None:
    """Download a file, unless it is already there.

    If another process is downloading it, wait for that process and share its result. Otherwise N waiting processes
    would each repeat a timeout, one after another.

    Args:
        url: Where to get the file.
        path: Where to put it. It only appears once it is complete and verified.
        hash_prefix: The first hex digits of its SHA-256 hash.
        connect_timeout: How many seconds to wait for each response. A redirect is a response too.
    """
    failure_file = path.with_name(f".{path.name}.failed")  # a unique line, and then the last error
    try:
        if has_hash(path, hash_prefix):
            return
        earlier_failure = _read_if_exists(failure_file)
        with _acquire_lock(path):
            if has_hash(path, hash_prefix):
                return
            if (failure := _read_if_exists(failure_file)) not in (earlier_failure, ""):
                raise DownloadError(failure.partition("\n")[2])
            for stale in (path, failure_file, *_partial_files(path)):
                stale.unlink(missing_ok=True)
            try:
                with_retries(lambda: _download_once(url, path, hash_prefix, connect_timeout))
            except DownloadError as error:
                write_text(failure_file, f"{uuid.uuid4()}\n{error}")
                raise
    except OSError as error:
        raise DownloadError(f"cannot use {path.parent}: {error.strerror}") from error


def has_hash(path: Path, hash_prefix: str) -> bool:
    """Return whether `path` is a file whose SHA-256 hash starts with `hash_prefix`."""
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest().startswith(hash_prefix)


def call_with_timeout(seconds: float, function: Callable[[], T]) -> T:
    """Return `function()`, or raise TimeoutError after `seconds`.

    A socket's timeout is not enough: it does not cover the DNS lookup, and it starts again for each address of a host.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # An executor's thread would keep Python from exiting.
    if not wait([future], seconds).done:
        raise TimeoutError(f"no response in {seconds:g} seconds")
    return future.result()


def _acquire_lock(path: Path) -> AbstractContextManager[object]:
    """While waiting, show the other process's progress, because its own output may not be visible."""
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=1)
    with suppress(Timeout):
        return lock.acquire()
    log.info("Waiting for another process to download %s.", path.name)
    with Progress(path.name, None, "bytes") as progress:
        shown = 0
        while True:
            with suppress(Timeout):
                return lock.acquire()
            with suppress(FileNotFoundError):  # The download has just ended.
                received = sum(file.stat().st_size for file in _partial_files(path))
                progress.advance(max(received - shown, 0))
                shown = max(received, shown)


def _read_if_exists(path: Path) -> str:
    with suppress(FileNotFoundError):
        return path.read_text("utf-8", "replace")
    return ""


def _partial_files(path: Path) -> list[Path]:
    return list(path.parent.glob(f".{path.name}.*.partial"))


def _open_url(url: str, connect_timeout: float) -> Any:
    """Follow the redirects from `url`, and return the last response."""
    opener = urllib.request.build_opener(_NoRedirects)
    for _ in range(MAX_REDIRECTS + 1):
        try:
            return call_with_timeout(connect_timeout, partial(opener.open, url, timeout=READ_TIMEOUT))
        except urllib.error.HTTPError as error:
            error.close()
            if error.code not in _REDIRECT_CODES or "Location" not in error.headers:
                raise http_error(error.code, error.headers.get("Retry-After")) from error
            url = urljoin(url, quote(error.headers["Location"], safe=string.punctuation, encoding="latin-1"))
            if urlsplit(url).scheme not in ("http", "https"):
                raise DownloadError("the server redirected to an address that is not HTTP") from error
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", error)
            # Only a server that was reached is tried again, so that a machine with no network fails quickly.
            if isinstance(reason, ConnectionResetError):
                raise TransientError("the server closed the connection") from error
            raise DownloadError(f"cannot reach the server: {reason}") from error
    raise DownloadError(f"the server redirected more than {MAX_REDIRECTS} times")


def _download_once(url: str, path: Path, hash_prefix: str, connect_timeout: float) -> None:
    response = _open_url(url, connect_timeout)
    length = response.headers.get("Content-Length", "")
    total = int(length) if length.isdecimal() else None
    digest = hashlib.sha256()
    log.info("Downloading %s to %s", url, path.parent)
    with response, atomic_write(path) as file, Progress(path.name, total, "bytes") as progress:
        while chunk := _read_chunk(response.read1):
            if max(file.tell() + len(chunk), total or 0) > MAX_BYTES:
                raise DownloadError(f"the file has more than {MAX_BYTES:,} bytes, so it is not the published file")
            file.write(chunk)
            digest.update(chunk)
            progress.advance(len(chunk))
        if total is not None and file.tell() < total:
            raise TransientError(f"the download was cut off after {file.tell():,} of {total:,} bytes")
        if (actual := digest.hexdigest()[: len(hash_prefix)]) != hash_prefix:
            raise DownloadError(f"the download's SHA-256 hash starts with {actual}, not {hash_prefix}")


def _read_chunk(read: Callable[[int], bytes]) -> bytes:
    try:
        return read(_CHUNK_BYTES)
    except TimeoutError as error:
        raise DownloadError(f"the download stalled for {READ_TIMEOUT:g} seconds") from error
    except (OSError, HTTPException) as error:
        raise TransientError(f"the download was cut off: {error}") from error
