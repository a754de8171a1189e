"""Which rows go into the next batch. Nothing here adds a token to a state."""

from operator import attrgetter

from laguna_lab.model.batch import DECODE_ROWS, Phase, Span
from laguna_lab.model.weights import BLOCK
from .sequence import Sequence

Spans = dict[Sequence, Span]


def sort_into_lanes(sequences: list[Sequence], chunk: int, long_is_free: bool) -> tuple[list[Sequence], list[Sequence]]:
    """Those for a short batch, and those for a long one. In each, the one that has waited longest comes first."""
    short: list[Sequence] = []
    long: list[Sequence] = []
    prompt_rows, most = 0, min(BLOCK, chunk)
    for sequence in sorted(sequences, key=attrgetter("last_pass")):
        missing = sequence.to_prefill
        if missing > most:
            long.append(sequence)
        else:
            short.append(sequence)
            prompt_rows += missing
    if long_is_free and not long and prompt_rows > most:  # many short prompts make a chunk, which reads experts once
        return [each for each in short if not each.to_prefill], [each for each in short if each.to_prefill]
    return short, long


def spans_of(sequences: list[Sequence], rows: int, may_draft: bool) -> Spans:
    """One batch of up to `rows`: a token of each decoding sequence, with its draft, then a chunk of each prompt."""
    spans: Spans = {}
    prompts = []
    sequences = sequences[: 1 if sequences[0].alone else DECODE_ROWS]
    spare = DECODE_ROWS - len(sequences)  # for drafts
    for sequence in sequences:
        assert sequence.prefix
        state, tokens = sequence.prefix.state, sequence.tokens
        if sequence.alone and len(sequences) > 1:
            continue  # it has a batch to itself once it has waited longest
        if sequence.to_prefill:
            prompts.append(sequence)
            continue
        ids = tokens[-1:]
        if may_draft and sequence.drafter:
            ids += sequence.drafter.draft(min(spare, min(sequence.most_tokens, state.kv_capacity) - len(tokens)))
        spans[sequence] = Span(state, state.length, ids, Phase.DECODE, len(ids))
        spare, rows = spare - (len(ids) - 1), rows - len(ids)

    prompts.sort(key=attrgetter("to_prefill"))  # they share equally, and what a short one leaves goes to the rest
    for place, sequence in enumerate(prompts):
        spans[sequence] = _next_chunk(sequence, max(rows // (len(prompts) - place), 1))
        rows -= len(spans[sequence].ids)
    return spans


def _next_chunk(sequence: Sequence, rows: int) -> Span:
    assert sequence.prefix
    state, tokens = sequence.prefix.state, sequence.tokens
    end = min(len(tokens), state.length + rows, *(at for at in sequence.snapshot_at if at > state.length))
    outputs = int(end == len(tokens)) if sequence.prompt_logits is None else end - state.length
    return Span(state, state.length, tokens[state.length : end], Phase.PREFILL, outputs)
