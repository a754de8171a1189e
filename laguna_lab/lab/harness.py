"""A model for lm-evaluation-harness. Importing this file registers it there, under the name `laguna-lab`.

The harness asks three things of a model: the log-likelihood of a continuation, that of a whole text, and a generation.
Text becomes tokens just as in the harness's own `hf` model, so the results of the two can be compared.
"""

import inspect
import logging
import random
import reprlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from laguna_lab.api import Model, PathLike, Sequence, Token, load
from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.text.request import Chat

try:
    import lm_eval.models  # noqa: F401  The harness registers its own models only while it knows no other
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, hash_string, make_disjoint_window
    from tqdm import tqdm
except ImportError as error:
    raise LagunaError('Tasks need lm-evaluation-harness: pip install "laguna-lab[eval]"') from error

log = logging.getLogger(__name__)

AUTO_BATCH, MOST_BATCH = 8, 64  # questions that run at once

Ids = tuple[int, ...]
Pair = tuple[tuple[str, str] | None, list[int], list[int]]  # any texts; the context's ids; the continuation's ids
T = TypeVar("T")
R = TypeVar("R")


class Generation(NamedTuple):
    """A request to generate."""

    ids: list[int]
    options: dict[str, Any]  # of `Model.generate`
    max_tokens: int  # as the task asks. `max_length` may leave room for fewer


@register_model("laguna-lab")
class HarnessModel(TemplateLM):
    """A `Model`, with whatever hooks it has at the time, or the name of one. docs/lab.md explains the options."""

    def __init__(
        self,
        model: Model | PathLike | None = None,
        *,
        batch_size: int | str = 1,
        max_length: int | None = None,
        truncate: bool = False,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        **loading: Any,
    ) -> None:
        """`loading` has the options of `load`."""
        super().__init__()
        for name in "device", "max_batch_size", "trust_remote_code":  # the harness passes these to every model
            loading.pop(name, None)
        self.batch_size = _batch_size(batch_size)
        self.max_gen_toks = whole_number("max_gen_toks", max_gen_toks, 1)
        for name, switch in ("truncate", truncate), ("add_bos_token", add_bos_token):
            if not isinstance(switch, bool | None):
                raise LagunaError(f"{name} must be True or False, not {reprlib.repr(switch)}.")
        if not isinstance(think_end_token, str | None):
            raise LagunaError(f"think_end_token must be text, such as </think>, not {reprlib.repr(think_end_token)}.")
        self.model = model = _loaded(model, loading)
        max_length = model.context if max_length is None else max_length
        self.max_length = whole_number("max_length", max_length, 1, model.context)
        self._tokenizer, self._truncate, self._add_bos = model.require_tokenizer(), truncate, add_bos_token
        self._thinking, self._think_end = enable_thinking, think_end_token
        self._truncated = Counter[str]()
        self._interrupted = threading.Event()

    def get_model_info(self) -> dict[str, Any]:
        """The harness puts this into its results, under "config"."""
        model = self.model
        return {
            "model_name": model.name,
            "checksum": model.plan.manifest.identity,
            "lossy_settings": model.lossy_settings,
            "kv": model.plan.kv,
            "expert_slots": model.expert_slots,
            "scored_by": "decode" if model.decode_may_differ else "prefill",
            "max_length": self.max_length,
            "truncated_prompts": self._truncated["prompts"],
            "truncated_answers": self._truncated["answers"],
        }

    # Tokens and chat templates.

    @property
    def eot_token_id(self) -> int:
        eos = self._special_id("eos_token")
        if eos is None and not self.model.defaults.stop_ids:
            raise LagunaError(f"{self.model.name} names no EOS token, and this task needs one to begin a text with.")
        return min(self.model.defaults.stop_ids) if eos is None else eos

    @property
    def prefix_token_id(self) -> int:
        """The context of a text that has none."""
        return self.eot_token_id if (bos := self._special_id("bos_token")) is None else bos

    def _special_id(self, name: str) -> int | None:
        return self._tokenizer.token_id(text) if (text := self.model.special_tokens.get(name)) else None

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """By default with any BOS that the tokenizer adds. A chat template may have written it already."""
        ids = self._tokenizer.encode(string)
        if (self._add_bos if add_special_tokens is None else add_special_tokens) is False:
            return ids
        if self._add_bos and (bos := self._special_id("bos_token")) is not None:
            return ids if ids[:1] == [bos] else [bos, *ids]
        return self._tokenizer.with_start(ids)

    @property
    def tokenizer_name(self) -> str:
        """The harness names its files of cached prompts by this, so it must tell chat templates apart."""
        template = f"{self.model.template.source} {self._thinking}"
        return f"{self.model.name.replace('/', '__')}-{hash_string(template)[:8]}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise LagunaError("A template cannot be chosen by name. Give its file, as the model's chat_template.")
        return self.model.template.source if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if add_generation_prompt:
            return self.model.template.render(chat_history, thinking=self._thinking)
        return self.model.template.render_continued(Chat(chat_history, thinking=self._thinking))

    # Log-likelihoods. `TemplateLM.loglikelihood` splits each text into its context's and its continuation's tokens.

    def _loglikelihood_tokens(
        self, requests: list[Pair], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        # The choices of a question run in a row, so that all but the first find their context in the prefix cache.
        # Choices that differ only in their last token, such as A, B, C and D, share all their logits.
        questions = defaultdict[Ids, dict[Ids, list[int]]](dict)  # context -> all but the last token -> requests
        for index, (texts, context, continuation) in enumerate(requests):
            if not context or not continuation:
                raise LagunaError(f"The context or the continuation of {reprlib.repr(texts)} has no token of its own.")
            context = self._fitted(context, self.max_length + 1 - len(continuation))
            questions[tuple(context)].setdefault(tuple(continuation[:-1]), []).append(index)

        def score_question(context: Ids) -> dict[int, tuple[float, bool]]:
            results = {}
            for start, indices in questions[context].items():
                last_ids = [requests[index][2][-1] for index in indices]
                scoring = self.model.scoring(context, [*start, last_ids[0]], also=last_ids)
                *shared, last = scoring.scores(self._read(scoring.sequence))
                logprob, is_greedy = sum(each.logprob for each in shared), all(each.is_greedy for each in shared)
                for index, token in zip(indices, last_ids, strict=True):
                    results[index] = logprob + last.alternatives[token], is_greedy and token == last.greedy_id
            return results

        found: dict[int, tuple[float, bool]] = {}
        for results in self._each(score_question, sorted(questions), "Scoring", disable_tqdm):
            found |= results
            for index, result in results.items():
                if texts := requests[index][0]:
                    self.cache_hook.add_partial("loglikelihood", texts, result)
        return [found[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """A text that is longer than `max_length` is cut into windows, so that each token is predicted once."""
        owners, pairs = [], list[Pair]()
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(index)
                context, continuation = make_disjoint_window(window)
                pairs.append((None, context, continuation))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(owners, self._loglikelihood_tokens(pairs, disable_tqdm), strict=True):
            totals[index] += logprob
        return totals

    # Generation.

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        generations = [self._generation(*request.args) for request in requests]

        def generate(index: int) -> tuple[int, list[Token]]:
            ids, options, wanted = generations[index]
            options = options | {"max_tokens": min(wanted, self.max_length + 1 - len(ids))}
            return index, list(self._read(self.model.sequence(ids, options)))

        answers, order = [""] * len(requests), sorted(range(len(requests)), key=lambda index: generations[index].ids)
        for index, tokens in self._each(generate, order, "Generating", disable_tqdm):
            if tokens[-1].finish_reason != "stop" and len(tokens) < generations[index].max_tokens:
                self._note_truncation("answers")
            answers[index] = self._answer_text([token.id for token in tokens], generations[index].options)
            self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])
        return answers

    def _generation(self, context: str, keywords: dict[str, Any]) -> Generation:
        """Translate the harness's keywords, and check them before anything is computed."""
        options, eos = dict(normalize_gen_kwargs(keywords, self.max_gen_toks)), self._special_id("eos_token")
        options["stop"] = [text for text in options.pop("until") if text]
        options["stop_ids"] = self.model.defaults.stop_ids | ({eos} - {None})
        if options.pop("do_sample"):
            options.setdefault("seed", random.getrandbits(63))  # the harness seeds `random`
        else:
            options["temperature"] = 0
        if options.get("num_beams") == 1:
            del options["num_beams"]
        max_tokens = whole_number("max_gen_toks", options.pop("max_gen_toks"), 1)
        self.model.defaults.updated(options, self.model.vocab_size)
        room = self.max_length - max_tokens if self._truncate else self.max_length
        return Generation(self._fitted(self.tok_encode(context) or [self.prefix_token_id], room), options, max_tokens)

    def _answer_text(self, ids: list[int], options: dict[str, Any]) -> str:
        """Without special tokens, any reasoning, and all from the first stop string on."""
        ids = ids[:-1] if ids[-1] in options["stop_ids"] else ids
        if self._think_end and (end := self._tokenizer.token_id(self._think_end)) in ids:  # it may be a special token
            ids = ids[len(ids) - ids[::-1].index(end) :]
        text = self._tokenizer.library.decode(ids, skip_special_tokens=True)
        return postprocess_generated_text(text, options["stop"], self._think_end)

    # What all requests share.

    def _fitted(self, context: list[int], room: int) -> list[int]:
        """The context, or with `truncate` its last `room` tokens."""
        if len(context) <= room:
            return context
        if room < 1 or not self._truncate:
            remedy = "" if room < 1 else ", or give truncate=True to drop the start of such prompts"
            raise LagunaError(
                f"A prompt of {len(context):,} tokens and its answer do not fit max_length, {self.max_length:,} "
                f"tokens. Raise that or the model's context{remedy}."
            )
        self._note_truncation("prompts")
        return context[-room:]

    def _note_truncation(self, what: str) -> None:
        self._truncated[what] += 1
        if self._truncated[what] == 1:
            log.warning("Some %s are cut to fit max_length, %d tokens. The results count them.", what, self.max_length)

    def _each(self, work: Callable[[T], R], items: list[T], title: str, quiet: bool) -> Iterator[R]:
        """`batch_size` threads, whose sequences the scheduler batches.

        Lossy routing depends on what the cache holds, and so on the order of the passes. One thread keeps that fixed.
        """
        threads = 1 if self.model.decode_may_differ else self.batch_size
        progress = partial(tqdm, desc=title, total=len(items), disable=quiet)
        self._interrupted.clear()
        if threads == 1:
            yield from progress(map(work, items))
            return
        with ThreadPoolExecutor(threads, "task") as pool:
            try:
                yield from progress(pool.map(work, items))
            finally:  # after an error or Ctrl-C
                self._interrupted.set()
                pool.shutdown(cancel_futures=True)

    def _read(self, sequence: Sequence) -> Iterator[Token]:
        def check(_: object) -> None:
            if self._interrupted.is_set():
                sequence.cancel()

        for token in self.model.read(sequence, on_prefill=check):
            check(token)
            yield token


def _batch_size(given: int | str) -> int:
    """The harness's command line passes it as text."""
    if isinstance(given, str) and given.startswith("auto"):
        return AUTO_BATCH
    number = int(given) if isinstance(given, str) and given.isdecimal() else given
    return whole_number("batch_size", number, 1, MOST_BATCH)


def _loaded(model: Model | PathLike | None, loading: dict[str, Any]) -> Model:
    known = [*inspect.signature(HarnessModel.__init__).parameters][1:-1] + [*inspect.signature(load).parameters][1:]
    if unknown := [name for name in loading if name not in known]:
        raise LagunaError(f"Unknown option {unknown[0]}; the options are {', '.join(known)}.")
    if model is None:
        raise LagunaError("Name the model in model_args, as in model=granite.")
    if not isinstance(model, Model):
        loading.setdefault("profile", False)  # so that no earlier run changes a score
        return load(model, **loading)
    if loading:
        raise LagunaError(f"{next(iter(loading))} is an option of `load`, and this model is loaded already.")
    return model
