"""The Chat tab: the conversation and its settings, and beside them the live view and the cache's controls."""

import time
from collections.abc import Iterator
from typing import Any

import gradio as gr

from ..errors import LagunaError
from ..experts.lookup import policy_name
from ..loaded import Settings
from ..text.tokenizer import check_text
from .answering import Answering, thinks_by_default
from .conversation import Conversation, Exchange
from .host import Host
from .markup import as_markdown, fenced, literal, problem, unfenced
from .parts import QUIET, Jobs, warn, widget

REFRESH_SECONDS = 0.2  # a redraw costs more than a small model's token
SAVE_SECONDS = 2  # between the browser's saves of an answer in the making
SLIDERS = {  # label, least, most, step
    "temperature": ("Temperature", 0, 2, 0.05),
    "top_k": ("Top-k (0 is off)", 0, 200, 1),
    "top_p": ("Top-p", 0, 1, 0.01),
    "min_p": ("Min-p", 0, 1, 0.01),
    "repetition_penalty": ("Repetition penalty", 0.5, 2, 0.01),
    "presence_penalty": ("Presence penalty", 0, 2, 0.05),
}
NUMBERS = {
    "thinking_budget": "Thinking budget, in tokens (empty: no limit)",
    "max_tokens": "Most new tokens (empty: no limit)",
    "seed": "Seed (empty: random)",
}
OPEN_CHAT = "() => localStorage[sessionStorage['laguna-lab open chat']] ?? ''"  # as static/history.js keeps it

Values = dict[Any, Any]  # by component


def bubbles(conversation: Conversation) -> list[tuple[int, dict[str, Any]]]:
    """Each bubble, after the number of its exchange."""
    shown: list[tuple[int, dict[str, Any]]] = []
    for number, each in enumerate(conversation.exchanges):
        shown.append((number, {"role": "user", "content": fenced(each.question, "verbatim")}))
        if each.reasoning.strip():
            thinking = not each.answer and each.note.startswith("Writing")
            folded = {"title": "Thinking", **({} if thinking else {"status": "done"})}
            shown.append((number, {"role": "assistant", "content": as_markdown(each.reasoning), "metadata": folded}))
        note = f'<small class="note">{literal(each.note)}</small>'
        shown.append((number, {"role": "assistant", "content": f"{as_markdown(each.answer)}\n\n{note}"}))
    return shown


def _drawn(conversation: Conversation) -> list[dict[str, Any]]:
    return [bubble for _, bubble in bubbles(conversation)]


def _whole(label: str, text: str | None) -> int | None:
    try:
        return int(text) if text and text.strip() else None
    except ValueError:
        raise LagunaError(f"{label} takes a whole number, not {text!r:.30}.") from None


class ChatTab:
    """The tab with the conversation, its settings, and the live map of the experts."""

    def __init__(self, page: gr.Blocks, host: Host) -> None:
        self.host, self.jobs = host, Jobs("An answer is still being written. Stop it, or wait for it.")
        with gr.Row():
            with gr.Column(scale=3, min_width=340, elem_id="talk"):
                self._lay_out_chat()
            with gr.Column(scale=2, min_width=340):
                widget("live")
                with gr.Row(elem_id="cache"):
                    self.slots = gr.Slider(1, 2, 1, step=1, label="Cache size, in experts", scale=2, buttons=[])
                    self.policy = gr.Dropdown(list(host.policies), label="Policy", min_width=110, filterable=False)
                about = "Prefers cached experts: faster, but the answers then depend on what the cache holds."
                self.route_bias = gr.Slider(
                    0, 0.5, 0, step=0.01, label="Route bias (0 is off)", info=about, buttons=[], elem_id="route-bias"
                )
        self.settings = [self.thinking, *self.sliders.values(), *self.numbers.values()]
        self.of_the_model = [*self.settings, self.slots, self.policy, self.route_bias]

        inputs: set[Any] = {self.saved, self.box, self.system, *self.settings}
        outputs = [self.chat, self.saved, self.box, self.problem]
        self.box.submit(self._ask, inputs, outputs, **QUIET)
        self.chat.retry(self._retry, inputs, outputs, **QUIET)
        self.chat.edit(self._edit, inputs, outputs, **QUIET)
        self.box.stop(self.jobs.stop, **QUIET)
        opened = [self.saved, self.chat, self.system, self.problem]
        gr.on([page.load, self.saved.select], self._open, self.saved, opened, js=OPEN_CHAT, **QUIET)
        latest: dict[str, Any] = {**QUIET, "trigger_mode": "always_last"}
        gr.on([self.slots.release, self.policy.input], self._retune, [self.slots, self.policy], **latest)
        self.route_bias.release(self._set_route_bias, self.route_bias, **latest)

    def _lay_out_chat(self) -> None:
        self.saved = widget("history")  # its value is the conversation
        self.chat = gr.Chatbot(
            show_label=False,
            height="max(calc(100vh - 295px), 340px)",
            buttons=[],
            editable="user",
            feedback_options=None,
            latex_delimiters=[],
            placeholder="Ask anything.",
            elem_id="chat",
        )
        self.problem = gr.HTML(elem_id="chat-problem")
        self.box = gr.Textbox(
            label="Message", show_label=False, placeholder="Type a message", submit_btn=True, max_lines=8, elem_id="box"
        )
        with gr.Accordion("System prompt, thinking and sampling", open=False):
            self.system = gr.Textbox(label="System prompt", placeholder="The model's own", lines=2)
            self.thinking = gr.Checkbox(label="Think before answering")
            with gr.Row():
                self.sliders = {  # a message may be sent before the model's own defaults arrive
                    name: gr.Slider(
                        least, most, getattr(Settings(), name), step=step, label=label, min_width=220, buttons=[]
                    )
                    for name, (label, least, most, step) in SLIDERS.items()
                }
                self.numbers = {name: gr.Textbox(label=label, min_width=220) for name, label in NUMBERS.items()}

    def defaults(self) -> Values:
        """The controls, as the loaded model would have them."""
        if not (model := self.host.model):
            return {control: gr.update(interactive=False) for control in (self.slots, self.policy, self.route_bias)}
        thinks = thinks_by_default(model)
        values: Values = {self.numbers["max_tokens"]: str(model.defaults.max_tokens or "")}
        for name, slider in self.sliders.items():
            value, (_, least, most, _) = getattr(model.defaults, name), SLIDERS[name]
            values[slider] = gr.update(value=value, minimum=min(least, value), maximum=max(most, value))
        info = "This model has no such switch." if thinks is None else ""
        values[self.thinking] = gr.update(value=bool(thinks), interactive=thinks is not None, info=info)
        most, cached = max(model.plan.slots(0), 1), bool(model.plan.records)
        slots = max(model.cache.slot_limit, 1)
        values[self.slots] = gr.update(value=slots, maximum=max(most, 2), interactive=cached)
        values[self.policy] = gr.update(value=policy_name(model.cache.policy), interactive=cached)
        route_bias = model.cache.route_bias
        values[self.route_bias] = gr.update(value=route_bias, maximum=max(route_bias, 0.5), interactive=cached)
        return values

    def _retune(self, slots: int, policy: str) -> None:
        try:
            self.host.retune(slots, policy)
        except LagunaError as error:
            warn(self.host.explain(error))

    def _set_route_bias(self, route_bias: float) -> None:
        try:
            self.host.set_route_bias(route_bias)
        except LagunaError as error:
            warn(self.host.explain(error))

    def _open(self, saved: str) -> tuple[Any, ...]:
        try:
            conversation = Conversation.from_json(saved)
        except LagunaError as error:
            return "", [], "", problem(str(error))
        return (
            (conversation.to_json(), _drawn(conversation), conversation.system, "")
            if saved
            else ("", [], gr.skip(), "")
        )

    def _ask(self, values: Values, request: gr.Request) -> Iterator[Values]:
        yield from self._answer(values, request, None, values[self.box])

    def _retry(self, values: Values, request: gr.Request) -> Iterator[Values]:
        yield from self._answer(values, request, -1, None)

    def _edit(self, values: Values, request: gr.Request, edit: gr.EditData) -> Iterator[Values]:
        bubble = edit.index if isinstance(edit.index, int) else edit.index[0]
        yield from self._answer(values, request, bubble, unfenced(edit.value))

    def _answer(self, values: Values, request: gr.Request, bubble: int | None, text: str | None) -> Iterator[Values]:
        """Answer `text` in place of the exchange at `bubble` and all after it. No text asks the same again."""
        old = None
        try:
            with self.jobs.one(request) as stop:
                old = Conversation.from_json(values[self.saved])
                new = self._continued(old, values[self.system], bubble, text)
                options = {name: values[slider] for name, slider in self.sliders.items()}
                options |= {name: _whole(name, values[box]) for name, box in self.numbers.items()}
                answering = Answering(self.host, new, values[self.thinking], options, stop)
                answering.start()
                emptied: Values = {"value": ""} if bubble is None else {}
                yield {self.box: gr.update(submit_btn=False, stop_btn=True, **emptied), self.problem: ""}
                yield from self._stream(answering)
            if answering.error and not answering.new_tokens:
                raise LagunaError(answering.error)
            yield self._at_rest(new) | {self.problem: problem(answering.error) if answering.error else ""}
        except LagunaError as error:  # the conversation stays as it was, and the question goes back into the box
            typed = text if bubble is None else "\n\n".join(filter(None, [values[self.box], text]))
            undone = self._at_rest(old, typed) if old else {}
            yield undone | {self.problem: problem(str(error))}

    @staticmethod
    def _continued(old: Conversation, system: str | None, bubble: int | None, text: str | None) -> Conversation:
        kept = len(old.exchanges)
        if bubble is not None:
            if not -len(shown := bubbles(old)) <= bubble < len(shown):
                raise LagunaError("That message is no longer in this chat.")
            kept = shown[bubble][0]
        question = old.exchanges[kept].question if text is None and bubble is not None else text or ""
        if not question.strip():
            raise LagunaError("The message is empty.")
        check_text("The message", question + (system or ""))
        return Conversation(old.id, system or "", [*old.exchanges[:kept], Exchange(question)])

    def _stream(self, answering: Answering) -> Iterator[Values]:
        conversation, saved_at = answering.conversation, time.monotonic()
        yield {self.chat: _drawn(conversation), self.saved: conversation.to_json(busy=True)}
        while True:
            answering.join(REFRESH_SECONDS)
            if not answering.is_alive():
                return
            update: Values = {self.chat: _drawn(conversation)}
            if time.monotonic() - saved_at > SAVE_SECONDS:
                update[self.saved], saved_at = conversation.to_json(busy=True), time.monotonic()
            yield update

    def _at_rest(self, conversation: Conversation, typed: str | None = None) -> Values:
        box = gr.update(submit_btn=True, stop_btn=False) | ({"value": typed} if typed else {})
        return {self.chat: _drawn(conversation), self.saved: conversation.to_json(), self.box: box}
