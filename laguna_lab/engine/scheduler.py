"""Continuous batching: which sequences run in the next forward pass, and what comes of it."""

from functools import partial
from operator import attrgetter

import numpy as np

from laguna_lab.backends.protocol import Backend
from laguna_lab.backends.saved_prefixes import common_length
from laguna_lab.errors import LagunaError, StageLost
from laguna_lab.experts.cache import Experts
from laguna_lab.experts.profile import Profile
from laguna_lab.model.batch import Phase, Span
from laguna_lab.model.weights import BLOCK
from laguna_lab.plan.memory_budget import MemoryBudget
from .batching import sort_into_lanes, spans_of
from .drafter import Drafter, FirstOf
from .forward_pass import ForwardPass, Totals
from .mtp_drafter import DraftLength, MtpDrafter
from .prefix_cache import PrefixCache
from .sequence import Sequence, check_logits
from .speculation import PromptLookup

FORK_TOKENS = 256  # a start that two prompts share is worth a snapshot, or a wait, from this length on
LONG = 0  # the lane of the long pass. The short lanes follow it, and in each lane one pass can be on its way


class Scheduler:
    """Runs many sequences on one backend, a step at a time. Only one thread may be inside it.

    Two passes can be on their way. The short one holds every decoding sequence, and any short prompts. The long one
    holds a chunk of each long prompt. They get equal time, as the long one pauses after each layer. So answers keep
    coming during a prefill, and its chunks can still be long, which reads each expert for many tokens.

    A backend with several stages has a short lane for each, and the sequences are shared among those.
    """

    def __init__(
        self, backend: Backend, prefixes: PrefixCache, memory: MemoryBudget, experts: Experts, profile: Profile
    ) -> None:
        self.backend: Backend | None = backend  # None once closed
        self.prefixes, self._memory, self._experts, self._profile = prefixes, memory, experts, profile
        self.totals, self._draft_length = Totals(), DraftLength()
        self._sequences: list[Sequence] = []  # those that hold a state
        self._passes: list[ForwardPass | None] = [None] * (1 + backend.stages)
        self._pass_number = 0
        self._long_lead = 0.0  # the seconds that the long pass has had beyond the short one
        self._interrupted = False  # set during a step, so it stays set after Ctrl-C

    def step(self, ready: list[Sequence], unread: list[Sequence]) -> bool:
        """Do a little for the `ready` sequences: one pass of decode, or one layer of prefill. False if nothing can run.

        `ready` is in the order of arrival. `unread` are those that nobody has read lately, whose states may be taken.
        """
        if self._interrupted:
            self.suspend_all()
        self._interrupted = True
        if self._memory.must_adapt():
            self._memory.adapt()
        self._retire()
        self._plan(self._admit(ready, unread))
        long, *shorts = self._passes
        short = min(filter(None, shorts), key=attrgetter("number"), default=None)  # the first in is the first out
        if forward := short if short and (not long or self._long_lead >= 0) else long:
            self._memory.hold_batch(len((long or forward).batch.ids))
            seconds = self._advance(forward)
            self._long_lead = self._long_lead + (seconds if forward is long else -seconds) if short and long else 0.0
        self._interrupted = False
        return forward is not None

    def suspend_all(self) -> None:
        """Drop the passes that are on their way, and take back every state. Each sequence then asks for one anew."""
        self._passes = [None] * len(self._passes)
        for sequence in self._sequences:
            sequence.prefix = sequence.drafter = None
        self._sequences = []
        for prefix in self.prefixes.kept:
            self.prefixes.take_back(prefix)

    def drop_passes(self) -> None:
        """Drop those that are on their way. Their sequences begin them again."""
        if any(self._passes):
            self.suspend_all()

    def close(self) -> None:
        self.suspend_all()
        self.backend = None
        self.prefixes.close()

    def _retire(self) -> None:
        """Let go of the sequences that have finished, failed or been cancelled, unless others still need their pass."""
        for sequence in tuple(self._sequences):
            if sequence.ending:
                lane = self._lane_of(sequence)
                forward = None if lane is None else self._passes[lane]
                if not forward or all(each.ending for each in forward.spans):
                    self._suspend(sequence)

    def _admit(self, ready: list[Sequence], unread: list[Sequence]) -> list[Sequence]:
        """Give each ready sequence a state with the capacity for its tokens. Returns those that have one, and no pass.

        Earlier arrivals come first. One that does not fit waits, and so do all later ones: none can starve it.
        """
        blocked = False
        for sequence in ready:
            prefix = sequence.prefix
            if sequence.ending or (len(sequence.tokens) <= prefix.state.kv_capacity if prefix else blocked):
                continue
            for other in unread:
                self._suspend(other)
            try:
                if prefix and sequence.prefix:
                    self._grow(sequence, ready)
                    blocked |= not sequence.prefix
                elif not self.prefixes.fits(len(sequence.tokens)):
                    blocked = True
                elif not self._waits_for_a_shared_start(sequence):
                    self._lend(sequence)
            except Exception as error:  # such as a device that is out of memory
                sequence.fail(error)
                self.suspend_all()
        busy = [sequence for forward in self._passes if forward for sequence in forward.spans]
        return [each for each in ready if each.prefix and not each.ending and each not in busy]

    def _lend(self, sequence: Sequence) -> None:
        assert self.backend
        self.backend.check()
        tokens, is_new = sequence.tokens, not sequence.started
        # The last token must pass the model for its logits. If all logits are wanted, so must those without any yet.
        reusable = len(tokens) - 1 if sequence.prompt_logits is None else sequence.logits_filled
        self._sequences.append(sequence)
        sequence.prefix, shared = self.prefixes.lend(tokens, reusable, is_new)
        sequence.drafter, kept = self._drafter_for(sequence), sequence.prefix.state.length
        if shared - kept >= FORK_TOKENS:  # the state could not go back to here, and a third prompt may want to
            sequence.snapshot_at.add(shared)
        if is_new:
            sequence.started, sequence.prefilled = True, kept
            for counts in sequence.counts, self.totals.tokens:
                counts.reused_tokens += kept

    def _drafter_for(self, sequence: Sequence) -> Drafter | None:
        assert self.backend
        settings, mtp, threads = sequence.settings, self.backend.mtp, self.backend.threads
        drafters: list[Drafter] = [PromptLookup(sequence.tokens)] if "lookup" in settings.drafters else []

        def run(count: int) -> tuple[list[int], float]:
            assert mtp
            assert sequence.prefix
            work = partial(mtp.draft, sequence.prefix.state, sequence.tokens[-1], count)
            return self.totals.run(work, self._experts, threads, of_decode=1)

        if mtp and "mtp" in settings.drafters:
            length = self._draft_length if settings.mtp_tokens is None else settings.mtp_tokens
            drafters.append(MtpDrafter(run, length, is_alone=lambda: len(self._sequences) == 1))
        return FirstOf(drafters) if len(drafters) > 1 else next(iter(drafters), None)

    def _grow(self, sequence: Sequence, ready: list[Sequence]) -> None:
        """Later arrivals give up their states if it needs the memory. If that is not enough, it gives up its own."""
        assert sequence.prefix
        later = ready[ready.index(sequence) + 1 :]
        while later and not self.prefixes.fits(len(sequence.tokens), sequence.prefix):
            self._suspend(later.pop())
        if sequence.prefix and self.prefixes.fits(len(sequence.tokens), sequence.prefix):
            self.prefixes.grow(sequence.prefix, len(sequence.tokens))
        else:
            self._suspend(sequence)

    def _waits_for_a_shared_start(self, sequence: Sequence) -> bool:
        """Is another sequence about to compute much of this one's prompt? Then it leaves a snapshot where they part."""
        for other in self._sequences if sequence.prompt_logits is None else ():
            if other.prefix and not other.ending and other.to_prefill:
                shared = min(common_length(other.tokens, sequence.tokens), len(sequence.tokens) - 1)
                if shared - other.prefix.state.length >= (1 if shared in other.snapshot_at else FORK_TOKENS):
                    other.snapshot_at.add(shared)
                    return True
        return False

    def _plan(self, sequences: list[Sequence]) -> None:
        """Start a pass in each lane that is free."""
        assert self.backend
        probes, chunk = self._experts.probes, self._memory.longest_chunk(self.backend.chunk)
        if probed := bool(probes.hooks or probes.listeners):  # a probe follows one sequence, in one pass at a time
            sequences = [] if any(self._passes) else sorted(sequences, key=lambda each: each.last_pass)[:1]
        # A draft's length depends on timing, and under a route bias the output would follow.
        may_draft = self.backend.batch_invariant and not probed and not self._experts.route_bias
        short, long = sort_into_lanes(sequences, chunk, not self._passes[LONG])
        share = -(-(len(self._sequences) - len(long)) // self.backend.stages)  # of each short lane
        for lane in reversed(range(len(self._passes))):
            if not self._passes[lane] and (waiting := long if lane == LONG else short[:share]):
                spans = spans_of(waiting, chunk if lane == LONG else min(BLOCK, chunk), may_draft)
                short, self._pass_number = [each for each in short if each not in spans], self._pass_number + 1
                self._passes[lane] = ForwardPass(self.backend, self._experts, spans, self._pass_number)
                for sequence in spans:
                    sequence.last_pass = self._pass_number

    def _advance(self, forward: ForwardPass) -> float:
        try:
            seconds = forward.advance(self.totals)
        except Exception as error:
            # In a shared pass, the fault may be any one's: say, an expert that cannot be read. Each tries again alone.
            for sequence in forward.spans:
                sequence.alone = True
                if len(forward.spans) == 1 or isinstance(error, StageLost):
                    sequence.fail(error)
                self._suspend(sequence)
            return 0.0
        if forward.done:
            self._passes[self._passes.index(forward)] = None
            self._finish(forward)
        return seconds

    def _finish(self, forward: ForwardPass) -> None:
        """Hand each sequence its logits. An error here is that sequence's own."""
        batch, first = forward.batch, 0
        rejected: list[int] = []  # rows
        for (sequence, span), rows in zip(forward.spans.items(), batch.rows, strict=True):
            logits, first, said = batch.logits[first : first + span.outputs], first + span.outputs, len(span.ids)
            try:
                if span.phase is Phase.PREFILL:
                    self._after_prefill(sequence, span, logits)
                else:
                    said = self._after_decode(sequence, span, logits, None if batch.has_prefill else forward.seconds)
            except Exception as error:
                sequence.fail(error)
            except BaseException:  # its sampler and its text may be half changed
                sequence.fail(LagunaError("This generation was interrupted, together with another. Start it again."))
                raise
            sequence.alone = sequence.prompt_logits is not None
            rejected += range(rows.start + said, rows.stop)
            if sequence.ending:
                self._suspend(sequence)
        self._profile.count(batch.routes, rejected)

    def _after_prefill(self, sequence: Sequence, span: Span, logits: np.ndarray) -> None:
        assert sequence.prefix
        end = span.start + len(span.ids)
        whole = end == len(sequence.tokens)
        for counts in sequence.counts, self.totals.tokens:
            counts.prefill_tokens += len(span.ids)
        if sequence.prompt_logits is not None:
            check_logits(logits)
            sequence.logits_filled = end
        # A sliding window or a delta net cannot go far back, so snapshots are taken where a later prompt may branch
        # off: at the end of this one, since the answer may come back spelled otherwise; and where others do. A prefill
        # that is interrupted goes on from its last passing one.
        elif whole or end in sequence.snapshot_at or end // FORK_TOKENS > span.start // FORK_TOKENS:
            sequence.prefix.snapshot(passing=not whole and end not in sequence.snapshot_at)
            self.prefixes.save(sequence.prefix, whole)
        if whole and not sequence.ending:
            sequence.extend(logits[-1:], [])

    def _after_decode(self, sequence: Sequence, span: Span, logits: np.ndarray, seconds: float | None) -> int:
        """Returns how many of the span's tokens were really said."""
        draft = span.ids[1:]
        accepted = 0 if sequence.ending else sequence.extend(logits, draft)
        for counts in sequence.counts, self.totals.tokens:
            counts.decode_tokens += 1 + accepted
            counts.drafted_tokens += len(draft)
            counts.accepted_tokens += accepted
        if sequence.drafter and seconds:
            sequence.drafter.learn(len(draft), accepted, seconds)
        return 1 + accepted

    def _suspend(self, sequence: Sequence) -> None:
        """Take back its state. If it is in a pass, that is dropped, and the others in it give theirs back too."""
        sequences = [sequence]
        if (lane := self._lane_of(sequence)) is not None and (forward := self._passes[lane]):
            sequences, self._passes[lane] = list(forward.spans), None
        for each in sequences:
            if each.prefix:
                self.prefixes.take_back(each.prefix)
                each.prefix = each.drafter = None
                self._sequences.remove(each)

    def _lane_of(self, sequence: Sequence) -> int | None:
        return next((lane for lane, each in enumerate(self._passes) if each and sequence in each.spans), None)
