"""A conversation. The browser keeps it, as JSON, and sends it with each request: the server remembers none."""

import json
from dataclasses import dataclass, field

from laguna_lab.errors import LagunaError
from laguna_lab.text.tokenizer import check_text


@dataclass
class Exchange:
    """A question, and the model's reasoning and answer."""

    question: str
    reasoning: str = ""
    answer: str = ""
    note: str = ""  # shown under the answer, and never sent to the model


@dataclass
class Conversation:
    """A chat, as the browser keeps it."""

    id: str = ""
    system: str = ""
    exchanges: list[Exchange] = field(default_factory=list)

    @classmethod
    def from_json(cls, text: str | None) -> "Conversation":
        if not text:
            return cls()
        try:
            fields = json.loads(text)
            found = cls(fields["id"], fields["system"], [Exchange(**each) for each in fields["exchanges"]])
            if found.exchanges:
                check_text("The message", found.exchanges[-1].question)
            check_text("The system prompt", found.system)
            texts = [found.id, *(text for each in found.exchanges for text in vars(each).values())]
            "".join(texts).encode()  # fails on anything but valid strings
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise LagunaError("This saved chat is damaged. Start a new one.") from error
        return found

    def messages(self, last: int) -> list[dict[str, str]]:
        """What the model is shown, to answer exchange number `last`.

        A question that got no answer is joined to the next question. After an empty assistant turn a model tends to
        answer with nothing too, and some templates refuse two user turns in a row.
        """
        messages = [{"role": "system", "content": self.system}] if self.system.strip() else []
        questions = []
        for each in self.exchanges[:last]:
            questions.append(each.question)
            if each.answer.strip():
                messages.append({"role": "user", "content": "\n\n".join(questions)})
                messages.append({"role": "assistant", "content": each.answer, "reasoning": each.reasoning})
                questions = []
        return [*messages, {"role": "user", "content": "\n\n".join([*questions, self.exchanges[last].question])}]
