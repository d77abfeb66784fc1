"""Calls to the Hugging Face Hub: retries, and errors that name the real cause."""

import re
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import Protocol, TypeVar

from tinychess.errors import HubError, HubNotFoundError, TinychessError

Result = TypeVar("Result")

MAX_ATTEMPTS = 4
MAX_TOTAL_DELAY_SECONDS = 60.0
FIRST_DELAY_SECONDS = 1.0
_RETRIED_STATUSES = {429, 500, 502, 503, 504}
_LOGIN_HINT = "Run `hf auth login`, or set HF_TOKEN."


class _Response(Protocol):
    """The attributes that responses of requests and of httpx share."""

    status_code: int
    headers: Mapping[str, str]


def _list_causes(error: BaseException) -> list[BaseException]:
    """Return the exception chain of `error`: transformers, datasets and the Hub's cache each wrap the HTTP error."""
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    return causes


def _find_response(error: BaseException) -> _Response | None:
    responses = (getattr(cause, "response", None) for cause in _list_causes(error))
    return next((response for response in responses if hasattr(response, "status_code")), None)


def _parse_retry_delay(response: _Response) -> float | None:
    """Return the seconds to wait, from `Retry-After` (seconds or a date) or from the Hub's own `RateLimit` header."""
    retry_after = response.headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    if date := parsedate_tz(retry_after):
        return max(0.0, mktime_tz(date) - time.time())
    window = re.search(r"\br=0\s*;\s*t=(\d+)", response.headers.get("RateLimit", ""))
    return float(window[1]) if window else None


def _summarize_error(error: BaseException) -> str:
    from huggingface_hub import get_token

    text = str(getattr(error, "server_message", None) or error).strip()
    if token := get_token():
        text = text.replace(token, "***")
    return next(iter(text.splitlines()), type(error).__name__)[:300].rstrip(".")


def _is_connection_error(error: BaseException) -> bool:
    # Releases of the Hub's client use requests, httpx or httpx2, whose exceptions share only their names.
    class_names = {base.__name__ for base in type(error).__mro__}
    return bool(class_names & {"ConnectionError", "TimeoutError", "Timeout", "TransportError"})


def translate_hub_error(description: str, error: Exception) -> HubError:
    """Build the one-line error for a failed Hub call, as "`description`: cause"."""
    from huggingface_hub import errors

    causes = _list_causes(error)
    response = _find_response(error)
    status = response.status_code if response is not None else None

    def has_cause(error_type: type[BaseException]) -> bool:
        return any(isinstance(cause, error_type) for cause in causes)

    if response is not None and status == HTTPStatus.TOO_MANY_REQUESTS:
        delay = _parse_retry_delay(response)
        retry_time = f"in {delay:.0f} s" if delay else "in a few minutes"
        return HubError(f"{description}: the Hub's rate limit was reached (HTTP 429). Try again {retry_time}.")
    if has_cause(errors.GatedRepoError):  # a subclass of RepositoryNotFoundError
        return HubError(f"{description}: the repository is gated. Request access on its Hub page. {_LOGIN_HINT}")
    if has_cause(errors.RepositoryNotFoundError):
        return HubNotFoundError(f"{description}: the Hub has no such repository, or it is private.")
    if has_cause(errors.RevisionNotFoundError):
        return HubNotFoundError(f"{description}: the repository has no such revision.")
    if status == HTTPStatus.NOT_FOUND:
        return HubNotFoundError(f"{description}: the Hub has no such file or repository (HTTP 404).")
    if status == HTTPStatus.UNAUTHORIZED:
        return HubError(f"{description}: the Hub rejected the access token (HTTP 401). {_LOGIN_HINT}")
    if status is not None:
        http_error = next(cause for cause in causes if getattr(cause, "response", None) is response)
        advice = " Try again later." if status in _RETRIED_STATUSES else ""
        return HubError(f"{description}: the Hub answered HTTP {status} ({_summarize_error(http_error)}).{advice}")
    if has_cause(errors.OfflineModeIsEnabled):
        return HubError(f"{description}: the Hub cannot be reached, because HF_HUB_OFFLINE is set.")
    if connection_error := next(filter(_is_connection_error, causes), None):
        return HubError(f"{description}: the Hub cannot be reached ({_summarize_error(connection_error)}).")
    return HubError(f"{description}: {_summarize_error(error)}.")


def call_hub(description: str, function: Callable[[], Result]) -> Result:
    """Return `function()`, retrying HTTP 429 and 5xx within MAX_ATTEMPTS and MAX_TOTAL_DELAY_SECONDS.

    `description` starts the error message, as in "Cannot download org/name". Any failure is raised as a HubError,
    which is a HubNotFoundError only if the repository, revision or file is missing. A TinychessError passes through.
    """
    attempt_count = 0
    total_delay = 0.0
    while True:
        try:
            return function()
        except TinychessError:
            raise
        except Exception as error:  # each release of the Hub's client raises those of another HTTP library
            response = _find_response(error)
            if response is None or response.status_code not in _RETRIED_STATUSES:
                raise translate_hub_error(description, error) from None
            delay = _parse_retry_delay(response)
            if delay is None:
                delay = FIRST_DELAY_SECONDS * 2**attempt_count
            attempt_count += 1
            total_delay += delay
            if attempt_count == MAX_ATTEMPTS or total_delay > MAX_TOTAL_DELAY_SECONDS:
                raise translate_hub_error(description, error) from None
        time.sleep(delay)
