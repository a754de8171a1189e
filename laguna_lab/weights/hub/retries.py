"""When to ask the hub again after a failure, and when to give up."""

import logging
import math
import threading
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from laguna_lab.errors import LagunaError

log = logging.getLogger(__name__)

PAUSES = 0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30  # seconds before each new try, while no bytes arrive; the last one repeats
DOWNLOAD_RETRY_SECONDS = 12 * 3600  # seconds that a download keeps retrying without getting a byte
QUERY_RETRY_SECONDS = 90  # the same for `plan` and `show`
OFFLINE_RETRY_SECONDS = 2  # the same if the hub has never answered
QUIET = 2  # seconds: a shorter wait is not logged
REMINDER = 600  # seconds after which a wait is logged again


class Unreachable(LagunaError):
    """The error for a hub that does not answer, as opposed to one that refuses."""


class AddressRefused(Exception):
    """The error for a file's signed address that its server refuses, most likely because it has expired."""


class Failures:
    """The consecutive failures of one request, since it last received a byte."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.count, self.refusals, self.since = 0, 0, time.monotonic()


class RetryPolicy:
    """Backoff, shared by all threads that download one model. When the hub rate-limits one thread, all wait."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.answered = False  # has the hub ever answered?
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._not_before, self._last_warning = -math.inf, ("", -math.inf)

    def wait_for_turn(self, pause: float = 0) -> None:
        """Call before each request."""
        end = time.monotonic() + pause
        while not self._closed.is_set():
            if (left := max(end, self._not_before) - time.monotonic()) <= 0:
                return
            time.sleep(min(left, 0.2))  # Windows delivers Ctrl-C only between waits
        raise LagunaError("The download has ended.")

    def after(self, error: Exception, failures: Failures, repo: str, file: str = "") -> None:
        """Wait until it is time for the next try, or raise if there is to be none."""
        response, what = getattr(error, "response", None), f"{repo}/{file}".rstrip("/")
        _raise_if_final(error, repo, file)
        self.answered |= response is not None
        asked, now = _asked_pause(response), time.monotonic()
        pause = max(PAUSES[min(failures.count, len(PAUSES) - 1)], asked)
        failures.count += 1
        failures.refusals += isinstance(error, AddressRefused)
        waited, cause = now + pause - failures.since, _cause(error)
        if waited > (self.seconds if self.answered else OFFLINE_RETRY_SECONDS):
            remedy = "Check the connection, or give a folder."
            if asked:
                remedy = f"It asks for a pause of {_duration(asked)}."
            raise Unreachable(f"Cannot download {what}: {cause}. {remedy}") from error
        if failures.refusals > len(PAUSES):  # each of these addresses was new, so expiry is not the reason
            raise Unreachable(f"Cannot download {what}: {cause}. Does a firewall block it?") from error
        with self._lock:
            if asked:
                self._not_before = max(self._not_before, now + asked)
            if (
                (asked or waited > QUIET)
                and self.answered
                and (cause != self._last_warning[0] or now > self._last_warning[1])
            ):
                self._last_warning = cause, now + (asked or REMINDER)
                plan = f"for {_duration(asked)}, as it asks" if asked else f"for up to {_duration(self.seconds)}"
                log.warning("Waiting %s: %s.", plan, cause)
        self.wait_for_turn(pause)

    def recovered(self, failures: Failures) -> None:
        """Call when bytes arrive."""
        self.answered = True
        if failures.count:
            with self._lock:
                if self._last_warning[0] and time.monotonic() >= self._not_before:
                    self._last_warning = "", -math.inf
                    log.warning("The hub answers again.")
        failures.clear()

    def close(self) -> None:
        """Make every waiting thread raise."""
        self._closed.set()


def _raise_if_final(error: Exception, repo: str, file: str) -> None:
    """Raise for an error that a retry cannot fix."""
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", 0)
    if isinstance(error, LagunaError):
        raise error
    if isinstance(error, errors.OfflineModeIsEnabled):
        raise Unreachable(f"Cannot download {repo}: HF_HUB_OFFLINE is set.") from error
    if isinstance(error, errors.GatedRepoError):
        raise LagunaError(f"{repo} is gated. Accept its terms on its hub page, and set HF_TOKEN.") from error
    if isinstance(error, errors.RevisionNotFoundError):
        raise LagunaError(f"{repo} is not on the hub: it has no such branch, tag or commit.") from error
    if isinstance(error, errors.EgressLimitError):
        raise LagunaError(f"Cannot download {repo}: the hub says that your limit of downloads is reached.") from error
    if isinstance(error, errors.HFValidationError) or (400 <= status < 500 and status not in (408, 429)):
        kind = f"{repo}/{file} is not a file" if file else f"{repo} is neither a folder nor a model"
        remedy = "Check the name; for a private or gated model, set HF_TOKEN."
        raise LagunaError(f"{kind} that the hub offers you. {remedy}") from error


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
