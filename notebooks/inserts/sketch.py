"""The one style of the course's diagrams: boxes, arrows and words on a sheet of paper.

A sheet is 90 units wide, and y runs down. It is opaque, so it looks the same in a light theme and in a dark one.
"""

import io
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

Point = tuple[float, float]
PAPER, INK, FAINT = "#f7f6f2", "#1c1c1c", "#555555"


class Tone(NamedTuple):
    """A box's colours."""

    fill: str
    edge: str


DATA = Tone("#ffffff", "#555555")  # text, and numbers on their way
WORK = Tone("#cfe6f5", "#0072b2")  # a computation, or weights that are always in memory
EXPERT = Tone("#fbe0a6", "#a86f00")  # a routed expert, or the part to look at
GOOD = Tone("#c4ebdc", "#00805d")  # kept, reused or allowed
BAD = Tone("#f8cfba", "#c04f00")  # missing, wrong or thrown away
IDLE = Tone("#e8e7e2", "#b0afaa")  # not in use


class Box(NamedTuple):
    """Where a box was drawn: its centre and its size."""

    x: float
    y: float
    width: float
    height: float

    @property
    def left(self) -> Point:
        return self.x - self.width / 2, self.y

    @property
    def right(self) -> Point:
        return self.x + self.width / 2, self.y

    @property
    def top(self) -> Point:
        return self.x, self.y - self.height / 2

    @property
    def bottom(self) -> Point:
        return self.x, self.y + self.height / 2


class Sketch:
    """A diagram that is being drawn."""

    def __init__(self, title: str, height: float) -> None:
        self.figure = Figure((9, height / 10), dpi=100, facecolor=PAPER)
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, 90), ylim=(height, 0))
        self.axes.set_axis_off()
        self.text(2, 2.8, title, ha="left", size=12, weight="bold")

    def text(self, x: float, y: float, words: str, **options: Any) -> None:
        usual: dict[str, Any] = {"ha": "center", "va": "center", "size": 10, "color": INK}
        self.axes.text(x, y, words, **usual | options)

    def note(self, x: float, y: float, words: str, ha: str = "center") -> None:
        self.text(x, y, words, ha=ha, size=9.5, color=FAINT, style="italic")

    def box(self, x: float, y: float, width: float, height: float, words: str = "", tone: Tone = DATA) -> Box:
        corner, shape = (x - width / 2, y - height / 2), f"round,pad=0,rounding_size={min(width, height, 5) / 8}"
        self.axes.add_patch(FancyBboxPatch(corner, width, height, shape, fc=tone.fill, ec=tone.edge, linewidth=1.1))
        self.text(x, y, words)
        return Box(x, y, width, height)

    def cells(
        self, x: float, y: float, labels: Sequence[Any], tones: Tone | Sequence[Tone], width: float, height: float = 4
    ) -> list[Box]:
        """A row of boxes, whose left end is at x."""
        each = [tones] * len(labels) if isinstance(tones, Tone) else tones
        return [
            self.box(x + (i + 0.5) * width, y, width - 0.3, height - 0.3, str(label).replace("-", "\u2212"), tone)
            for i, (label, tone) in enumerate(zip(labels, each, strict=True))
        ]

    def table(self, rows: Sequence[tuple[str, str, Sequence[Tone], str]], width: float) -> None:
        """Each row has a name, its cells' words with spaces between, their tones, and a remark."""
        for row, (name, words, tones, remark) in enumerate(rows):
            self.text(13, y := 9 + 6.2 * row, name, ha="right")
            last = self.cells(15, y, words.split(), tones, width, 5)[-1]
            self.note(last.right[0] + 2, y, remark, "left")

    def arrow(self, *points: Point, dashed: bool = False) -> None:
        """Through the points, with its head at the last."""
        line: dict[str, Any] = {"color": INK, "linewidth": 1.1, "linestyle": "--" if dashed else "-"}
        self.axes.plot(*zip(*points[:-1], strict=True), **line)
        head = {"arrowstyle": "-|>", "shrinkA": 0, "shrinkB": 1, "mutation_scale": 12}
        self.axes.annotate("", points[-1], points[-2], arrowprops=line | head)

    def chain(self, y: float, steps: Sequence[tuple[str, Tone]], height: float = 7, gap: float = 3.5) -> list[Box]:
        """Boxes across the whole sheet, each with an arrow to the next."""
        width = (86 + gap) / len(steps) - gap
        boxes = [self.box(2 + width / 2 + i * (width + gap), y, width, height, *step) for i, step in enumerate(steps)]
        for one, following in itertools.pairwise(boxes):
            self.arrow(one.right, following.left)
        return boxes

    def png(self) -> bytes:
        """The file also holds the words as text, by which a test can tell that a stored copy is out of date."""
        words = "\n".join(text.get_text() for text in self.axes.texts)
        self.figure.savefig(drawn := io.BytesIO(), format="png", metadata={"Description": words, "Software": None})
        return drawn.getvalue()
