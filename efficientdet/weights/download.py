"""Downloading a file into the cache, once per machine, with a hash check, timeouts and retries.

`torch.hub.download_url_to_file` is not used, because it has no timeout, no size limit and no lock.
"""

import hashlib
import tempfile
import threading
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from urllib.parse import unquote

import urllib3
from filelock import FileLock, Timeout

from efficientdet.common.console import Progress, log
from efficientdet.common.files import atomic_write
from efficientdet.errors import InputError

READ_TIMEOUT = 30.0  # seconds without any data
MAX_BYTES = 2**30  # The largest file, D7x, has 0.3 GB.


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        try:
            return super().parse_retry_after(retry_after)
        except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            return 0  # The usual backoff applies, as if there were no header.


# Only a server that was reached is tried again, so that a machine with no network fails quickly.
RETRY = _Retry(
    total=None,
    connect=0,
    other=0,
    read=3,
    status=3,
    redirect=10,
    status_forcelist=(429, *range(500, 600)),
    raise_on_status=False,
    backoff_factor=0.5,
    retry_after_max=20,
)


class DownloadError(InputError):
    """Pretrained weights are not available."""


def download(url: str, path: Path, hash_prefix: str, connect_timeout: float) -> None:
    """Download a file, unless it is already there. If another process is downloading it, wait for that process.

    Args:
        url: Where to get the file.
        path: Where to put it. It only appears once it is complete and verified.
        hash_prefix: The first hex digits of its SHA-256 hash.
        connect_timeout: How many seconds to wait for the server's first response, and for each connection.
    """
    try:
        if has_hash(path, hash_prefix):
            return
        tempfile.TemporaryFile(dir=path.parent).close()  # A read-only folder is reported before the network is tried.
        client = _client_for(url, connect_timeout)
        # This comes before the lock, so that the processes of a machine with no network time out together.
        with suppress(urllib3.exceptions.ProtocolError):  # A server that hangs up was reached, so it is tried again.
            call_with_timeout(connect_timeout, lambda: client.request("HEAD", url, retries=False, redirect=False))
        with _acquire_lock(path):
            if not has_hash(path, hash_prefix):
                _download_with_retries(client, url, path, hash_prefix)
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise DownloadError(str(getattr(error, "reason", error))) from error


def has_hash(path: Path, hash_prefix: str) -> bool:
    """Return whether `path` is a file whose SHA-256 hash starts with `hash_prefix`."""
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest().startswith(hash_prefix)


def call_with_timeout(seconds: float, function: Callable[[], object]) -> None:
    """Call `function`, and raise TimeoutError if it has not returned after `seconds`.

    A socket's timeout is not enough: it does not cover the DNS lookup, and it starts again for each address of a host.
    """
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # An executor's thread would keep Python from exiting.
    if not wait([future], seconds).done:
        raise TimeoutError(f"no response in {seconds:g} seconds")
    future.result()


def _client_for(url: str, connect_timeout: float) -> urllib3.PoolManager:
    """urllib3 uses the system's certificates by default, but it has to be given the system's proxy."""
    address = urllib3.util.parse_url(url)
    if address.scheme not in ("http", "https"):
        raise DownloadError("the address does not start with http:// or https://")
    timeout = urllib3.Timeout(connect=connect_timeout, read=READ_TIMEOUT)
    proxy = urllib.request.getproxies().get(address.scheme)
    if not proxy or urllib.request.proxy_bypass(address.netloc or ""):
        return urllib3.PoolManager(timeout=timeout)
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers, timeout=timeout)


def _acquire_lock(path: Path) -> AbstractContextManager[object]:
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another process to download %s.", path.name)
        return lock.acquire()


def _download_with_retries(client: urllib3.PoolManager, url: str, path: Path, hash_prefix: str) -> None:
    for left_by_killed_process in path.parent.glob(f".{path.name}.*.partial"):
        left_by_killed_process.unlink()
    log.info("Downloading %s to %s", url, path.parent)
    retry = RETRY
    while True:
        with client.request("GET", url, retries=retry, preload_content=False) as response:
            try:
                return _save(response, path, hash_prefix)
            except urllib3.exceptions.ProtocolError as error:  # urllib3 does not retry a body that it streams.
                retry = retry.increment("GET", url, error=error)
                retry.sleep()


def _save(response: urllib3.BaseHTTPResponse, path: Path, hash_prefix: str) -> None:
    if response.status != 200:
        raise DownloadError(f"the server returned HTTP {response.status}")
    digest = hashlib.sha256()
    with atomic_write(path) as file, Progress(path.name, response.length_remaining, "bytes") as progress:
        for chunk in response.stream():
            if file.tell() + len(chunk) + (response.length_remaining or 0) > MAX_BYTES:
                raise DownloadError(f"the file has more than {MAX_BYTES:,} bytes, so it is not the published file")
            file.write(chunk)
            digest.update(chunk)
            progress.advance(len(chunk))
        if not digest.hexdigest().startswith(hash_prefix):
            raise DownloadError(f"the download's SHA-256 hash starts with {digest.hexdigest()[:8]}, not {hash_prefix}")
