"""Retrying a request after a transient failure."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import TypeVar

from efficientdet.common.console import log
from efficientdet.errors import InputError

MAX_ATTEMPTS = 4
BACKOFF_SECONDS = 0.5  # before the second attempt. It doubles for each further attempt.
MAX_RETRY_AFTER = 20.0  # the longest wait, in seconds, that a server can ask for

T = TypeVar("T")


class DownloadError(InputError):
    """Pretrained weights are not available."""


class TransientError(DownloadError):
    """Another attempt may succeed. `retry_after` is the response's Retry-After header, if it has one."""

    def __init__(self, message: str, retry_after: str | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def http_error(status: int, retry_after: str | None) -> DownloadError:
    """Return the error for a response with this `status` and `retry_after` header. 429 and 5xx are transient."""
    message = f"the server returned HTTP {status}"
    if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return TransientError(message, retry_after)
    return DownloadError(message)


def with_retries(function: Callable[[], T]) -> T:
    """Return `function()`. If it raises TransientError, wait and call it again, up to `MAX_ATTEMPTS` times in all."""
    for attempt in range(MAX_ATTEMPTS - 1):
        try:
            return function()
        except TransientError as error:
            delay = max(BACKOFF_SECONDS * 2**attempt, min(_parse_retry_after(error.retry_after), MAX_RETRY_AFTER))
            log.info("Trying again in %.1f seconds, because %s.", delay, error)
            time.sleep(delay)
    return function()


def _parse_retry_after(header: str | None) -> float:
    """The header is a number of seconds or a date. Any other value asks for no wait."""
    text = (header or "").strip()
    if text.isdecimal():
        return float(text)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(text):
            return mktime_tz(date) - time.time()
    return 0
