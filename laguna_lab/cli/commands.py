"""The commands and their flags."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .. import api
from ..checkpoints.files import read_text
from ..errors import LagunaError
from ..lab.bench import bench
from ..lab.quality import evaluate
from ..plan import parse_ram
from .terminal import chat_loop, note, note_error, note_finish, plain_errors, report, show


def _loading(help: str) -> Any:
    return Option(help=help, rich_help_panel="Loading")


def _sampling(help: str) -> Any:
    return Option(help=help, rich_help_panel="Sampling (unset: the model's own defaults)")


ModelName = Annotated[str, Argument(help="A container, a checkpoint folder, a hub id, or granite or smollm2.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Ram = Annotated[str | None, _loading("Memory to use, such as 20GB. Default: 80% of what is available.")]
Slots = Annotated[int | None, _loading("Experts in the cache, over all layers. Default: what fits.")]
Threads = Annotated[int | None, _loading("Default: one per physical core.")]
Context = Annotated[int | None, _loading("Tokens of context. Default: what fits.")]
MaxTokens = Annotated[int | None, _sampling("Stop after this many new tokens.")]
Temperature = Annotated[float | None, _sampling("0 is greedy.")]
TopK = Annotated[int | None, _sampling("Keep the k likeliest tokens; 0 keeps all.")]
TopP = Annotated[float | None, _sampling("Keep the likeliest tokens that together reach this probability.")]
MinP = Annotated[float | None, _sampling("Drop tokens less likely than this share of the likeliest.")]
Presence = Annotated[float | None, _sampling("Subtracted from the logit of a token that was generated.")]
Frequency = Annotated[float | None, _sampling("The same, once for each time.")]
Repetition = Annotated[float | None, _sampling("Scales down tokens seen in the prompt or the answer; 1 is off.")]
Seed = Annotated[int | None, _sampling("Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, _sampling("Stop before this text. May be repeated.")]

_LOADING = ("ram", "expert_slots", "threads", "context")


def _load(call: typer.Context) -> api.Model:
    return api.load(call.params["model"], **{name: call.params[name] for name in _LOADING})


def _options(call: typer.Context, *others: str) -> dict[str, Any]:
    """The flags that are options of generation: all but the model, how it is loaded, and `others`."""
    skipped = ("model", *_LOADING, *others)
    return {name: value for name, value in call.params.items() if name not in skipped and value != ()}


cli = typer.Typer(help="Run mixture-of-experts models that are larger than your RAM.", add_completion=False)
app_cli = typer.Typer(add_completion=False)


@cli.command()
def convert(
    source: Annotated[str, Argument(help="A checkpoint folder, a hub id, or granite or smollm2.")],
    dest: Annotated[Path, Argument(help="A new or empty folder.")],
    experts: Annotated[str, Option(help="Precision of the routed experts: int4, int8 or f32.")] = "int4",
    dense: Annotated[str, Option(help="Precision of the other matrices: int4, int8 or f32.")] = "int8",
) -> None:
    """Convert a safetensors checkpoint into a container."""
    note(f"Wrote {api.convert(source, dest, experts, dense)}")


@cli.command()
def run(
    call: typer.Context,
    model: ModelName,
    prompt: Annotated[str | None, Argument(help="The text to continue.")] = None,
    ids: Annotated[str | None, Option(help="Token ids to continue instead, such as 2,785,5215. Prints ids.")] = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    presence_penalty: Presence = None,
    frequency_penalty: Frequency = None,
    repetition_penalty: Repetition = None,
    seed: Seed = None,
    stop: Stop = None,
    ram: Ram = None,
    expert_slots: Slots = None,
    threads: Threads = None,
    context: Context = None,
) -> None:
    """Continue a prompt, with no chat template."""
    if (prompt is None) == (ids is None):
        raise LagunaError("Give either a prompt or --ids.")
    start = _parse_ids(ids) if ids is not None else prompt or ""
    with _load(call) as loaded:
        finish = None
        for count, token in enumerate(loaded.generate(start, **_options(call, "prompt", "ids"))):
            show(token.text if ids is None else f"{' ' if count else ''}{token.id}", sys.stdout)
            finish = token.finish_reason
        print(flush=True)
        note_finish(finish, loaded)


def _parse_ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", text)
    for word in words:
        if not re.fullmatch(r"-?[0-9]{1,18}", word):
            raise LagunaError(f"--ids takes whole numbers, such as 2,785,5215, not {word!r}.")
    return [int(word) for word in words]


@cli.command()
def chat(
    call: typer.Context,
    model: ModelName,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    thinking: Annotated[bool | None, Option(help="For a model that can reason first. Default: its own.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    presence_penalty: Presence = None,
    frequency_penalty: Frequency = None,
    repetition_penalty: Repetition = None,
    seed: Seed = None,
    stop: Stop = None,
    ram: Ram = None,
    expert_slots: Slots = None,
    threads: Threads = None,
    context: Context = None,
) -> None:
    """Chat in the terminal, one line a turn."""
    with _load(call) as loaded:
        chat_loop(loaded, system, _options(call, "system"))


@cli.command("bench")
def bench_command(
    call: typer.Context,
    model: ModelName,
    prompt_tokens: Annotated[int, Option(help="Tokens to prefill.")] = 512,
    new_tokens: Annotated[int, Option(help="Tokens to decode after them.")] = 64,
    warm_up: Annotated[bool, Option(help="Run once before measuring, on other tokens.")] = True,
    as_json: Json = False,
    ram: Ram = None,
    expert_slots: Slots = None,
    threads: Threads = None,
    context: Context = None,
) -> None:
    """Measure prefill and decode speed."""
    with _load(call) as loaded:
        report(bench(loaded, prompt_tokens, new_tokens, warm_up), as_json)


@cli.command("eval")
def eval_command(
    model: ModelName,
    text: Annotated[Path, Argument(help="A text file.")],
    reference: Annotated[str | None, Option(help="A second model, for KL and top-token agreement.")] = None,
    window: Annotated[int, Option(help="Tokens in a window; its second half is scored.")] = 512,
    max_windows: Annotated[int | None, Option(help="Score only this many. Default: all.")] = None,
    as_json: Json = False,
    ram: Ram = None,
    threads: Threads = None,
) -> None:
    """Measure perplexity on a text file, and the distance from a second model."""
    content = read_text(text)
    names = [model] if reference is None else [model, reference]
    share = parse_ram(ram) // len(names)
    with ExitStack() as stack:
        first, *second = (stack.enter_context(api.load(name, ram=share, threads=threads)) for name in names)
        report(evaluate(first, content, second[0] if second else None, window, max_windows), as_json)


@app_cli.command()
def app(
    call: typer.Context,
    model: Annotated[str, Option(help="A container, a checkpoint folder, a hub id or a short name.")] = "granite",
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: the first free one from 7860.")] = None,
    ram: Ram = None,
    expert_slots: Slots = None,
    threads: Threads = None,
    context: Context = None,
) -> None:
    """Chat with a model in your browser."""
    from ..ui.serve import serve  # importing gradio takes seconds

    with _load(call) as loaded:
        serve(loaded, port)


def _start(commands: typer.Typer, arguments: list[str]) -> None:
    with plain_errors():
        try:
            sys.exit(typer.main.get_command(commands).main(arguments, standalone_mode=False))
        except typer.TyperException as error:  # a wrong flag: one line, like every other mistake
            note_error(f"{error.format_message()} See --help.")
            sys.exit(2)


def main() -> None:
    _start(cli, sys.argv[1:] or ["--help"])


def app_main() -> None:
    _start(app_cli, sys.argv[1:])
