"""The diagrams of chapters 1 to 9."""

import math

from matplotlib.patches import Circle

from .sketch import BAD, DATA, EXPERT, FAINT, GOOD, IDLE, WORK, Sketch


def next_token() -> Sketch:
    s = Sketch("A language model writes one token at a time", 27)
    steps = [("The text so far:\n“for i in”", DATA), ("The model", WORK), ("A score for\nevery token", DATA)]
    first, *_, last = s.chain(11, [*steps, ("Choose one", WORK), ("The next token:\n“range”", GOOD)])
    s.arrow(last.bottom, (last.x, 21), (first.x, 21), first.bottom)
    s.note(45, 23.3, "add it to the text, and ask again")
    return s


def prefill_and_decode() -> Sketch:
    s = Sketch("One pass for the whole prompt, then one for each new token", 31)
    words = ["def", "add", "(", "a", ",", "b", ")", ":"]
    for row, known in enumerate((4, 5, 6, 7)):
        tones = [WORK] * known if row == 0 else [IDLE] * (known - 1) + [WORK]
        s.cells(22, 9 + 5 * row, words[: known + 1], [*tones, GOOD], 7)
        s.text(2, 9 + 5 * row, f"Pass {row + 1}: {'decode' if row else 'prefill'}", ha="left")
    s.note(45, 28.5, "blue: goes through the model        grey: remembered        green: comes out")
    return s


def mixture() -> Sketch:
    s = Sketch("A token uses few experts, so most can stay on the disk", 36)
    token, router = s.box(8, 13, 11, 6, "A token"), s.box(24, 13, 12, 6, "Router", WORK)
    s.arrow(token.right, router.left)
    s.text(38, 19.5, "In memory", ha="right")
    s.text(38, 29, "On the disk", ha="right")
    cached = s.cells(40, 19.5, [1, 4, 9, 6], [EXPERT, IDLE, EXPERT, EXPERT], 6, 5)
    stored = s.cells(40, 29, range(12), [EXPERT if e == 6 else IDLE for e in range(12)], 4)
    for slot in cached[0], cached[2], cached[3]:
        s.arrow(router.right, (slot.x, 13), slot.top)
    s.note(47, 10.8, "chooses experts 1, 9 and 6")
    s.arrow(stored[6].top, cached[3].bottom, dashed=True)
    s.note(66, 19.5, "1 and 9 were here;\n6 had to be read", "left")
    s.note(64, 33.3, "all of the layer's experts")
    return s


def residual_stream() -> Sketch:
    s = Sketch("Each block reads the stream, and adds to it", 31)
    start, end = s.box(8.5, 23, 13, 6, "Embedding", WORK), s.box(81, 23, 14, 6, "Norm and\noutput head", WORK)
    before = start.right
    for x in 19, 46:
        norm, block = s.box(x + 3, 11, 8, 5, "Norm", WORK), s.box(x + 16, 11, 11, 5, "Block", WORK)
        plus = s.box(x + 16, 23, 4, 4, "+")
        s.arrow((norm.x, 23), norm.bottom)
        s.arrow(norm.right, block.left)
        s.arrow(block.bottom, plus.top)
        s.arrow(before, plus.left)
        before = plus.right
    s.arrow(before, end.left)
    s.note(45, 28, "the residual stream: one vector of D numbers for each token")
    return s


def attention() -> Sketch:
    s = Sketch("A query is compared with every key, and gets a blend of the values", 40)
    rows = [
        ("Token", ["a", "b", "c (now)"], IDLE),
        ("Key", ["(2, 0, 0, 0)", "(0, 2, 0, 0)", "(0, 0, 2, 0)"], DATA),
        ("Score", ["2", "1", "0"], WORK),
        ("Share", ["0.67", "0.24", "0.09"], WORK),
        ("Value", ["(10, 0)", "(0, 10)", "(0, 0)"], DATA),
    ]
    for row, (name, labels, tone) in enumerate(rows):
        s.text(10, 9 + 6.5 * row, name, ha="right")
        s.cells(12, 9 + 6.5 * row, labels, tone, 14, 5)
    s.arrow(s.box(77, 15.5, 20, 6, "The query of c\n(2, 1, 0, 0)").left, (54, 15.5))
    s.note(56, 22, "query · key / √4", "left")
    s.note(56, 28.5, "softmax of the scores", "left")
    s.arrow((54, 35), s.box(77, 35, 20, 6, "The blend\n(6.7, 2.4)", GOOD).left)
    return s


def shared_keys() -> Sketch:
    s = Sketch("Grouped-query attention: six query heads share two key-value heads", 26)
    queries = s.cells(24, 10, [f"q {h}" for h in range(6)], DATA, 10, 5)
    shared = [s.box(39 + 30 * g, 21, 22, 5, f"keys and values {g}", WORK) for g in range(2)]
    for h, query in enumerate(queries):
        s.arrow(query.bottom, (shared[h // 3].x + 6 * (h % 3 - 1), shared[0].top[1]))
    s.note(2, 10, "needed only now", "left")
    s.note(2, 21, "kept for every token", "left")
    return s


def clocks() -> Sketch:
    s = Sketch("Rope turns each pair of numbers by an angle that grows with the position", 34)
    for row, (name, degrees) in enumerate([("A fast pair\n60° a token", 60), ("A slow pair\n10° a token", 10)]):
        s.text(2, y := 15 + 12 * row, name, ha="left")
        for position in range(6):
            x, angle = 22 + 12 * position, math.radians(degrees * position)
            s.axes.add_patch(Circle((x, y), 4.6, fc=WORK.fill, ec=WORK.edge))
            s.arrow((x, y), (x + 4.6 * math.cos(angle), y - 4.6 * math.sin(angle)))
    for position in range(6):
        s.note(22 + 12 * position, 8, f"position {position}")
    return s


def ring() -> Sketch:
    s = Sketch("A window of 6 as a ring: position 8 takes the slot of position 2", 40)
    s.axes.add_patch(Circle((70, 23), 11, fill=False, ec=FAINT, linestyle=":"))
    for slot, position in enumerate([6, 7, 8, 3, 4, 5]):
        across, up = math.sin(slot * math.pi / 3), math.cos(slot * math.pi / 3)
        s.box(70 + 11 * across, 23 - 11 * up, 5, 4.5, str(position), GOOD if position == 8 else WORK)
        s.note(70 + 17 * across, 23 - 15 * up, f"slot {slot}")
    s.cells(3, 20, range(9), [IDLE] * 3 + [WORK] * 5 + [GOOD], 5, 5)
    s.note(25, 15, "positions in the text")
    s.note(10.5, 25, "out of sight")
    s.note(33, 25, "what position 8 can see")
    s.text(70, 23, "slot =\nposition mod 6")
    return s


def router() -> Sketch:
    s = Sketch("The router chooses by affinity plus bias, and weighs by affinity alone", 39)
    chosen = [EXPERT, IDLE, EXPERT, IDLE]
    rows = [
        ("Expert", "0 1 2 3", [IDLE] * 4, ""),
        ("Affinity", "0.9 0.7 0.6 0.2", [DATA] * 4, "how well each suits this token"),
        ("Bias", "0.0 -0.1 0.1 0.2", [WORK] * 4, "the same for every token"),
        ("Their sum", "0.9 0.6 0.7 0.4", chosen, "the best two are chosen"),
        ("Share", "0.6 0 0.4 0", chosen, "0.9 and 0.6, divided by 1.5"),
    ]
    s.table(rows, 11)
    return s


def whole_model() -> Sketch:
    s = Sketch("The whole of nano", 31)
    ids, embedding = s.box(9, 8, 13, 5, "Ids [T]"), s.box(9, 19, 13, 12, "Embedding", WORK)
    s.arrow(ids.bottom, embedding.top)
    before = embedding.right
    for layer, kind in enumerate(["global", "sliding", "sliding", "sliding", "global"]):
        frame = s.box(x := 23 + 11.4 * layer, 19, 9.4, 12, tone=IDLE)
        s.box(x, 16.3, 8.4, 4.6, kind, WORK)
        s.box(x, 21.7, 8.4, 4.6, *(("experts", EXPERT) if layer else ("MLP", WORK)))
        s.note(x, 11, f"layer {layer}")
        s.arrow(before, frame.left)
        before = frame.right
    head = s.box(82, 19, 12, 12, "Norm and\noutput\nhead", WORK)
    s.arrow(before, head.left)
    s.arrow(head.top, s.box(82, 8, 13, 5, "Logits [T, V]").bottom)
    s.note(45, 28, "Laguna S has 48 layers: every fourth is global, and all but the first have experts")
    return s


def one_layer() -> Sketch:
    s = Sketch("One layer", 45)
    upper = ["Norm", "Queries, keys\nand values", "Norm and rope\non q and k", "Blend the\nvisible values"]
    attention = s.chain(10, [(words, WORK) for words in [*upper, "Gate, and\noutput matrix"]], gap=3)
    norm, router = s.box(attention[0].x, 35, 14.8, 7, "Norm", WORK), s.box(28, 33, 13, 5, "Router", WORK)
    experts, shared = s.box(51, 33, 22, 5, "K of the E experts", EXPERT), s.box(51, 40, 22, 5, "Shared expert", WORK)
    total = s.box(attention[-1].x, 35, 14.8, 7, "Weighted\nsum", WORK)
    first, second = s.box(total.x, 19, 4, 4, "+"), s.box(total.x, 26.5, 4, 4, "+")
    s.text(3, 19, "in")
    s.text(87.5, 26.5, "out")
    for path in [
        ((5, 19), first.left),
        ((norm.x, 19), attention[0].bottom),
        (attention[-1].bottom, first.top),
        (first.bottom, (first.x, 22.7), (norm.x, 22.7), norm.top),
        ((norm.x, 26.5), second.left),
        ((norm.right[0], 33), router.left),
        (router.right, experts.left),
        (norm.bottom, (norm.x, 40), shared.left),
        (experts.right, (total.left[0], 33)),
        (shared.right, (total.x, 40), total.bottom),
        (total.top, second.bottom),
        (second.right, (85.5, 26.5)),
    ]:
        s.arrow(*path)
    s.note(45, 17.3, "the residual stream [T, D]")
    return s


def draw() -> Sketch:
    s = Sketch("Cut off the tail, lay the rest end to end, and see where a random number falls", 30)
    shares = {"a": 0.5, "b": 0.3, "c": 0.15, "d": 0.05}
    for y, kept, total in (10, "abcd", 1.0), (19, "ab", 0.8):
        x = 17.0
        for name in kept:
            width = 70 * shares[name] / total
            words = name if name == "d" else f"{name}: {shares[name] / total:.3g}"
            s.box(x + width / 2, y, width - 0.3, 5, words, BAD if name in "cd" else GOOD if y > 10 else WORK)
            x += width
    s.text(2, 10, "The model's", ha="left")
    s.text(2, 19, "The best two", ha="left")
    s.arrow((66, 26), (66, 21.5))
    s.note(66, 27.5, "0.7 chooses b")
    s.note(17, 23.5, "0")
    s.note(87, 23.5, "1")
    return s


_ALL = next_token, prefill_and_decode, mixture, residual_stream, attention, shared_keys, clocks, ring, router
DIAGRAMS = {each.__name__: each for each in (*_ALL, whole_model, one_layer, draw)}
