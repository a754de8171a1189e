"""Jinja as transformers sets it up for chat templates, and the script of the process in which they are rendered.

This file imports nothing of laguna_lab, so that the process starts quickly and stays small. `sandbox.py` is its parent.
"""

import faulthandler
import functools
import json
import os
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

ORPHAN_SECONDS = 30  # of wall time before an orphan ends, for each CPU second that a template may take


def environment(sources: dict[str, Any]) -> jinja2.Environment:
    """Jinja's sandbox, in which a template can reach and change nothing outside itself."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationTag, loopcontrols],
        loader=jinja2.DictLoader(sources),
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals["raise_exception"] = _refuse
    return jinja


class _GenerationTag(Extension):
    """The Jinja tag {% generation %}, which marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(4)
def _compiled(sources_json: str, name: str) -> jinja2.Template:
    return environment(json.loads(sources_json)).get_template(name)


def _reply(sources: dict[str, Any], name: str, variables: dict[str, Any], now: str) -> dict[str, str]:
    clock = {"strftime_now": lambda form: datetime.fromisoformat(now).strftime(form)}
    try:
        return {"text": _compiled(json.dumps(sources), name).render(clock | variables)}
    except RecursionError:
        return {"runaway": "calls itself without end, or its input is nested too deeply"}
    except MemoryError:
        return {"runaway": "needs more memory than there is"}
    except Exception as error:  # a template is a program, and can fail in any way
        return {"error": f"{type(error).__name__}: {error}"}


def _answer_requests() -> None:
    """A request is a line of JSON, and so is its reply."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C to the parent's children too
    print(os.getpid(), flush=True)
    for line in sys.stdin.buffer:
        seconds, (sources, name, defaults, now), conversation = json.loads(line)
        # The parent enforces the limits. Should the parent be killed meanwhile, this timer ends an endless loop.
        faulthandler.dump_traceback_later(ORPHAN_SECONDS * max(seconds, 1), exit=True)
        reply = json.dumps(_reply(sources, name, defaults | conversation, now), ensure_ascii=False)
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.buffer.writelines([reply.encode(errors="surrogatepass"), b"\n"])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _answer_requests()
