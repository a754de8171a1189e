"""Where a prompt gets snapshots: at the places where a later prompt is likely to part from it."""

from dataclasses import dataclass

INTERVAL = 1024  # tokens between snapshots, so a prompt that parts inside a message recomputes fewer than this
FEW_TOKENS = 32  # a snapshot also serves this many before it. Recomputing them is cheaper than keeping a state for them
TAG_TOKENS = FEW_TOKENS // 2  # allowed for the template's tags before a message's text, and for those after it


@dataclass(frozen=True)
class Outline:
    """Where a chat's messages lie in its prompt, in tokens. Plain text has an empty outline."""

    texts: tuple[tuple[int, int], ...] = ()  # where the text of each message, but the assistant's, starts and ends
    system_length: int = 0  # the tools and the system prompt end here, before any text of the user's
    has_answers: bool = False  # the assistant has spoken already

    @property
    def newest(self) -> int:
        """Where the newest message starts."""
        return self.texts[-1][0] if self.texts else 0

    def same_conversation_from(self, prompt_length: int) -> int:
        """A later prompt that shares this many tokens is this conversation's next turn, and not a branch of it.

        Agents add a reminder to the newest message, and leave it out next time. But a first message is all that tells
        two conversations apart.
        """
        if self.has_answers and self.newest > self.system_length:
            return max(self.newest - TAG_TOKENS, prompt_length - INTERVAL)
        if self.texts:
            return self.texts[-1][1]
        return max(prompt_length - TAG_TOKENS, prompt_length // 2) + 1

    def snapshot_points(self, prompt_length: int) -> dict[int, bool]:
        """The lengths that get a snapshot besides the intervals, and whether prompts are *likely* to part there."""
        likely = {self.system_length, self.newest, prompt_length}
        wanted = {start for start, _ in self.texts}
        for (_, end), (next_start, _) in zip(self.texts, [*self.texts[1:], (prompt_length, 0)], strict=False):
            if next_start - end > FEW_TOKENS:  # or the snapshot at `next_start` can be cut back to here
                wanted.add(end + TAG_TOKENS)
        points, later = {prompt_length: True}, prompt_length
        for at in sorted(wanted | likely, reverse=True):
            if at > FEW_TOKENS and (later - at > TAG_TOKENS or at == self.system_length):
                later = at
            points[later] = points.get(later, False) or (at in likely and at > FEW_TOKENS)
        return points
