"""Downloads and converts a model, in a child process."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..api import Check, convert_and_report
from ..errors import LagunaError
from ..plan.choices import plan_or_offer
from ..probes import Report
from ..store.folder_lock import ContainerExists, tidy
from ..store.manifest import is_container
from ..store.precision import Choice
from .child import report_to_parent, run_child, serve_parent


def fetch(
    source: str,
    dest: Path,
    yes: bool,
    budget: dict[str, Any] | None,
    report: Report,
    warn: Callable[[str], None],
    check: Callable[[], None],
) -> None:
    """A model that does not fit `budget`, the keywords of its memory plan, is refused before its weights are fetched.

    `warn` hears what the work is waiting for. `check` is called often, and cancels by raising.
    """
    try:
        run_child(__name__, [source, str(dest), yes, budget], check, warn, report)
    finally:
        tidy(dest)
    if not is_container(dest):
        raise LagunaError(f"The conversion of {source} broke off. The terminal may say why.")


def _convert(source: str, dest: str, yes: bool, budget: dict[str, Any] | None) -> None:
    check: Check = partial(plan_or_offer, **budget) if budget else lambda manifest: None  # a cluster plans as it loads
    with suppress(ContainerExists):  # another process got there first
        convert_and_report(source, dest, Choice(), yes=yes, report=report_to_parent, precompile=True, check=check)


if __name__ == "__main__":
    serve_parent(_convert)
