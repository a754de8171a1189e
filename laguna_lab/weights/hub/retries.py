"""When to ask the hub again after a failure, and when to give up."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from laguna_lab.errors import LagunaError

log = logging.getLogger(__name__)

PAUSES = 0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30  # seconds before each new try, while no bytes arrive; the last one repeats
DOWNLOAD_RETRY_SECONDS = 12 * 3600  # seconds that a download keeps retrying without getting a byte
QUERY_RETRY_SECONDS = 90  # the same for `plan` and `show`
OFFLINE_RETRY_SECONDS = 2  # the same if the hub has never answered
QUIET = 2  # seconds: a shorter wait is not logged
REMINDER = 600  # seconds after which a wait is logged again

CHECK_TOKEN = "Check your token, which comes from HF_TOKEN or `hf auth login`. A public model needs none."

Piece = TypeVar("Piece")


class Unreachable(LagunaError):
    """The error for a hub that does not answer, as opposed to one that refuses."""


class AddressRefused(Exception):
    """The error for a file's signed address that its server refuses, most likely because it has expired."""


class RetryPolicy:
    """Backoff, shared by all threads that download one model. When the hub rate-limits one thread, all wait."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._answered = False  # has the hub ever answered?
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._not_before, self._last_cause, self._next_warning = -math.inf, "", -math.inf

    def stream(self, request: Callable[[], Iterable[Piece]], repo: str, file: str = "") -> Iterator[Piece]:
        """Yield what `request()` yields. After a failure it is called again, and must go on from where it broke."""
        failures, since, pause = list[type](), time.monotonic(), 0.0  # the kinds of error since the last piece arrived
        while True:
            self._wait(pause)
            try:
                for piece in request():
                    if failures and self._last_cause and time.monotonic() >= self._not_before:
                        self._last_cause = ""
                        log.warning("The hub answers again.")
                    self._answered, failures, since = True, [], time.monotonic()
                    yield piece
                return
            except Exception as error:  # the client raises its HTTP library's errors as well as its own
                _raise_if_final(error, repo, file)
                failures.append(type(error))
                pause = self._pause_after(error, failures, since, f"{repo}/{file}".rstrip("/"))

    def call(self, request: Callable[[], Piece], repo: str) -> Piece:
        return next(self.stream(lambda: [request()], repo))

    def close(self) -> None:
        """Make every waiting thread raise."""
        self._closed.set()

    def _wait(self, pause: float) -> None:
        end = time.monotonic() + pause
        while not self._closed.is_set():
            if (left := max(end, self._not_before) - time.monotonic()) <= 0:
                return
            time.sleep(min(left, 0.2))  # Windows delivers Ctrl-C only between waits
        raise LagunaError("The download has ended.")

    def _pause_after(self, error: Exception, failures: list[type], since: float, what: str) -> float:
        """The seconds until the next try. Raises if there is to be none."""
        response = getattr(error, "response", None)
        self._answered |= response is not None
        asked, now = _asked_pause(response), time.monotonic()
        pause = max(PAUSES[min(len(failures), len(PAUSES)) - 1], asked)
        waited, cause = now + pause - since, _cause(error)
        if waited > (self.seconds if self._answered else OFFLINE_RETRY_SECONDS):
            remedy = f"It asks for a pause of {_duration(asked)}" if asked else "Check the connection, or give a folder"
            raise Unreachable(f"Cannot download {what}: {cause}. {remedy}.") from error
        if failures.count(AddressRefused) > len(PAUSES):  # each of these addresses was new, so none had expired
            raise Unreachable(f"Cannot download {what}: {cause}. Does a firewall block it?") from error
        with self._lock:
            self._not_before = max(self._not_before, now + asked)
            if self._answered and (asked or waited > QUIET) and (cause != self._last_cause or now > self._next_warning):
                self._last_cause, self._next_warning = cause, now + (asked or REMINDER)
                plan = f"for {_duration(asked)}, as it asks" if asked else f"for up to {_duration(self.seconds)}"
                log.warning("Waiting %s: %s.", plan, cause)
        return pause


def _raise_if_final(error: Exception, repo: str, file: str) -> None:
    """Raise for an error that a retry cannot fix."""
    from huggingface_hub import errors

    if isinstance(error, LagunaError):
        raise error
    if isinstance(error, errors.OfflineModeIsEnabled):
        raise Unreachable(f"Cannot download {repo}: HF_HUB_OFFLINE is set.") from error
    if isinstance(error, errors.HFValidationError):
        raise LagunaError(_not_found(repo, file)) from error
    if isinstance(error, UnicodeEncodeError) and error.object.startswith("Bearer "):
        raise LagunaError(f"Your token has a character that is not ASCII. {CHECK_TOKEN}") from None
    if isinstance(error, errors.RevisionNotFoundError):
        raise LagunaError(f"{repo} is not on the hub: it has no such branch, tag or commit.") from error
    if isinstance(error, errors.EgressLimitError):
        raise LagunaError(f"Cannot download {repo}: the hub says that your limit of downloads is reached.") from error
    response = getattr(error, "response", None)
    if response is not None and response.is_client_error and response.status_code not in (408, 429):
        raise LagunaError(_refusal(response, repo, file)) from error


def _refusal(response: Any, repo: str, file: str) -> str:
    """What to tell the user about a 4xx response. It quotes the hub's reason, from X-Error-Message."""
    status, code = response.status_code, response.headers.get("X-Error-Code")
    has_token = "Authorization" in response.request.headers
    message = "".join(filter(str.isprintable, response.headers.get("X-Error-Message", "")))[:500]
    reason = f'HTTP {status}: "{message}"' if message else f"HTTP {status}"
    if code == "GatedRepo":
        return f"{repo} is gated ({reason}). Accept its terms on its hub page, and set HF_TOKEN."
    # Without a token, a missing model gets a 401 like a private one, with a misleading message about passwords.
    if status == 404 or code == "RepoNotFound" or (status == 401 and not has_token):
        return _not_found(repo, file)
    remedy = f" {CHECK_TOKEN}" if status in (401, 403) and has_token else ""
    return f"The hub refuses {f'{repo}/{file}' if file else repo} ({reason}).{remedy}"


def _not_found(repo: str, file: str) -> str:
    kind = f"{repo}/{file} is not a file" if file else f"{repo} is neither a folder nor a model"
    return f"{kind} that the hub offers you. Check the name; for a private or gated model, set HF_TOKEN."


def _asked_pause(response: Any) -> float:
    """The seconds that a response asks for: in the hub's own RateLimit header, or in Retry-After. Else 0."""
    from huggingface_hub.utils import parse_ratelimit_headers

    if response is None:
        return 0
    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "").strip()
    if response.status_code == 429 and limit and not limit.remaining:  # every response has a RateLimit header
        return limit.reset_in_seconds + 1  # the hub rounds down
    with suppress(ValueError):
        return int(after) if after.isdigit() else max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    return 0


def _cause(error: Exception) -> str:
    if isinstance(error, AddressRefused):
        return str(error)
    if (response := getattr(error, "response", None)) is None:
        return f"there is no connection to the hub ({str(error).strip().partition(chr(10))[0] or type(error).__name__})"
    if response.status_code == 429:
        return "the hub limits the rate of requests"
    return f"the hub is not available (HTTP {response.status_code})"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
