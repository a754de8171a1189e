import gzip
import json
import random
import re
import tracemalloc

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.lab import trace_csv, trace_rows
from laguna_lab.lab.trace import HIT, LAYER
from . import tiny
from .marks import WINDOWS
from .test_configs import mutate


def events(trace):
    return [(request.layer, request.chosen.tolist(), request.prefill) for request, _ in trace.requests()]


def test_a_trace_holds_what_the_model_did(container):
    with laguna_lab.load(container(), expert_slots=20) as model:
        with lab.record(model) as recording:
            tiny.forced_logits(model, 30, 40)
        found, stats, trace = lab.activations(model, tiny.PROMPT[:40], "layers.2.*"), model.stats, recording.trace
    assert trace["tokens"].tolist() == tiny.PROMPT[:40]
    assert trace["prefill"].tolist() == [True] * 4 + [False] * 40
    picks, chosen = trace.of_picks("layer") == 2, found["layers.2.chosen"]
    np.testing.assert_array_equal(trace["experts"][picks], chosen.ravel())
    np.testing.assert_array_equal(trace.pick_tokens[picks], np.arange(40).repeat(3))
    np.testing.assert_array_equal(trace["weights"][picks], found["layers.2.routing_weights"].ravel().astype("f2"))
    scores = np.take_along_axis(found["layers.2.router_scores"], chosen, 1)
    np.testing.assert_array_equal(trace["scores"][picks], scores.ravel().astype("f2"))
    assert trace["guess_count"].tolist() == [0] * 4 + [0, 3, 3, 3] * 10
    decode_hits = (trace["outcomes"][~trace.of_picks("prefill")] == HIT).sum()
    assert 0 < decode_hits == trace.live["hits"] <= stats.hits
    assert len(trace["dropped"]) > trace.live["wasted_guesses"]
    assert (trace["timeline"][:, 0] == LAYER).sum() == 44


def test_nothing_to_record(container, model):
    with lab.record(model) as recording:
        pass
    with pytest.raises(LagunaError, match="Nothing was recorded"):
        _ = recording.trace
    model.close()
    with pytest.raises(LagunaError, match="closed"), lab.record(model):
        pass
    with laguna_lab.load(container("llama")) as dense, pytest.raises(LagunaError, match="no routed"), lab.record(dense):
        pass


def test_a_trace_file_keeps_everything(recorded, tmp_path):
    lab.write_trace(recorded, tmp_path / "run")
    back = lab.read_trace(tmp_path / "run")
    np.testing.assert_equal(back.columns, recorded.columns)
    np.testing.assert_equal(back.starts, recorded.starts)
    for name in ("name", "shape", "sizes", "topics", "texts", "live"):
        assert getattr(back, name) == getattr(recorded, name)


def test_a_version_1_trace_still_opens():
    """Never write the stored trace again: add one for each new version."""
    trace = lab.read_trace(tiny.DATA / "trace-v1.trace")
    replay = lab.simulate(trace, "lru")
    assert (replay.hits, replay.misses) == (trace.live["hits"], trace.live["misses"])
    assert (list(trace.topics.values()), len(trace.starts[0].cached)) == (["first", "second"], 20)


@pytest.mark.parametrize("name", ["run.csv", "run.CSV.gz"])
def test_csv_keeps_the_routing_and_the_chunks(model, tmp_path, name):
    tiny.backend_of(model).chunk = 7
    with lab.record(model) as recording:
        recording.topic("=SUM(A1)")
        tiny.forced_logits(model, 20, 25)
    lab.write_trace(recording.trace, tmp_path / name)
    back, data = lab.read_trace(tmp_path / name), (tmp_path / name).read_bytes()
    assert events(back) == events(recording.trace)
    np.testing.assert_array_equal(back["weights"], recording.trace["weights"])
    assert b"=" not in (gzip.decompress(data) if name.endswith("gz") else data)


PLAIN = "step,layer,expert,weight,phase\n0,0,4,0.5,0\n0,2,1,0.5,0\n1,0,5,0.5,0\n1,2,1,0.5,0\n2,0,4,0.5,1\n2,2,3,0.5,1\n"
PLAIN_EVENTS = [(0, [[4], [5]], True), (2, [[1], [1]], True), (0, [[4]], False), (2, [[3]], False)]


def rows_of(change):
    header, *rows = PLAIN.splitlines()
    return "\n".join([header, *change(rows)])


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(PLAIN.encode("utf-16")),
        "sep=;\n" + PLAIN.replace(",", ";").replace("0.5", "0,5"),
        PLAIN.replace("\n", "\r").upper(),
        PLAIN.replace(",", ", ").replace("0.5", "50%"),
        'My "trace,,\n\n' + re.sub(r"[\w.]+", r'"\g<0>"', PLAIN) + ',,,,\n"# the end, really",,\n  # "\n',
        re.sub(r"(?m)^(\w+),(\w+),(\w+)", r"café,\3,\1,\2", PLAIN).encode("cp1252"),
        re.sub(r"(?<![.\d])(\d),", r"\1.0,", PLAIN),
        PLAIN.replace(",0\n", ",Prefill\n").replace(",1\n", ",DECODE\n"),
        rows_of(reversed),
        rows_of(lambda rows: [*rows[:3], PLAIN.splitlines()[0], *rows[3:]]),
        re.sub(r"(?m)^(\d)", r'"1,00\1"', PLAIN),
        re.sub(r"(?m)^(\d)", "1\xa000\\1\xa0", PLAIN).replace("step", "step\xa0").encode("cp1252"),
        re.sub(r"(?m)^(\d)", "1’00\\1", PLAIN).encode("cp1252"),
        PLAIN + "#3,0,4,0.5,1\n# 3,2,1,0.5,1\n#####\n#TODO, some day, more\n#really?\n",
        "token," + re.sub(r"(?m)^(\d)", r"#if,\1", PLAIN).replace("#if,2", "#,2") + "# a,3,0,4,0.5,1\n#note\n",
        PLAIN.replace("\n2,", "\n0,"),  # each phase counts its own steps
    ],
)
def test_csv_however_it_was_saved(tmp_path, saved):
    (tmp_path / "t").write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    trace = lab.read_trace(tmp_path / "t")
    assert (events(trace), trace["weights"].tolist()) == (PLAIN_EVENTS, [0.5] * 6)


@pytest.mark.parametrize("block", [1, 1 << 20])
def test_a_quoted_cell_may_hold_line_breaks(tmp_path, monkeypatch, block):
    monkeypatch.setattr(trace_csv, "BLOCK_CHARACTERS", block)
    text = 'text,step,layer,expert\n"\n",0,0,1\n"a\n\n""b"",\n",1,0,2\n5",2,0,3\n'
    (path := tmp_path / "t").write_text(text)
    assert lab.read_trace(path)["experts"].tolist() == [1, 2, 3]
    path.write_text(text + "a,3,0,x\n")
    with pytest.raises(LagunaError, match=r"line 9, column 4 \(expert\)"):
        lab.read_trace(path)


@pytest.mark.parametrize("block", [1000, 1 << 20])
@pytest.mark.parametrize("later", ["a", '"a"', 'a"', '"'])
@pytest.mark.parametrize("stray", ['40,0,1,"a', '"40,0,1,a'])
def test_an_unclosed_quote_is_named_where_it_opens(tmp_path, monkeypatch, stray, later, block):
    """A later quote closes it, and would swallow the rows between."""
    monkeypatch.setattr(trace_csv, "BLOCK_CHARACTERS", block)
    lines = ["step,layer,expert,text", *(f"{step},0,1,a" for step in range(360))]
    lines[41], lines[300] = stray, f"299,0,1,{later}"
    (tmp_path / "t").write_text("\n".join(lines))
    with pytest.raises(LagunaError, match="line 42: a quote is not closed"):
        lab.read_trace(tmp_path / "t")


def test_a_long_csv_takes_a_few_times_its_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_csv, "BLOCK_CHARACTERS", 30_000)
    rows = (f"{row // 64},{row // 8 % 8},{row % 8},0.5\n" for row in range(64_000))
    (path := tmp_path / "t").write_text("step,layer,expert,weight\n" + "".join(rows))
    tracemalloc.start()
    try:
        trace, (_, peak) = lab.read_trace(path), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert trace["experts"].tolist() == [*range(8)] * 8000
    assert peak < 8 * sum(column.nbytes for column in trace.columns.values())


def test_too_little_memory_is_a_clear_error(recorded, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(trace_rows, "available_memory", lambda: 1000)
    monkeypatch.setattr(np, "load", refuse)
    for name in ("t.csv", "t.trace"):
        lab.write_trace(recorded, tmp_path / name)
        with pytest.raises(LagunaError, match=f"not enough memory to read .*{name}"):
            lab.read_trace(tmp_path / name)


def test_two_runs_in_one_csv_are_not_merged(tmp_path):
    (tmp_path / "t").write_text(PLAIN + PLAIN)
    assert events(lab.read_trace(tmp_path / "t")) == PLAIN_EVENTS * 2


def test_runs_may_start_at_other_steps_and_the_last_may_be_cut_off(tmp_path):
    rows = [f"{step},{layer},{layer}" for steps in ((3, 4, 5), (2, 3, 4)) for step in steps for layer in (0, 1)]
    (tmp_path / "t").write_text("\n".join(["step,layer,expert", *rows[:-1]]))
    assert lab.read_trace(tmp_path / "t")["layer"].tolist() == [0, 1] * 5 + [0]


def test_a_prefill_step_may_be_a_batch_of_tokens(tmp_path):
    (tmp_path / "t").write_text("step,layer,expert,phase\n0,0,1,0\n0,0,2,0\n0,0,1,0\n0,1,3,0\n0,1,3,0\n0,1,1,0\n")
    assert lab.read_trace(tmp_path / "t")["experts"].tolist() == [1, 2, 1, 3, 3, 1]


@pytest.mark.parametrize("order", ["as written", "reversed", "shuffled", "by layer", "by expert"])
def test_a_doubled_row_is_named_wherever_it_stands(recorded, tmp_path, order):
    lab.write_trace(recorded, path := tmp_path / "t.csv")
    chance, (header, *rows) = random.Random(0), path.read_text().splitlines()
    rows = {
        "as written": rows,
        "reversed": rows[::-1],
        "shuffled": chance.sample(rows, len(rows)),
        "by layer": sorted(rows, key=lambda row: row.split(",")[1]),
        "by expert": sorted(rows, key=lambda row: row.split(",")[2]),
    }[order]
    for at in (0, len(rows) - 1, *chance.sample(range(len(rows)), 3)):
        for to in (0, at, len(rows), chance.randrange(len(rows))):
            lines = [header, *rows[:to], rows[at], *rows[to:]]
            first, second = (number for number, line in enumerate(lines, 1) if line == rows[at])
            path.write_text("\n".join(lines))
            with pytest.raises(LagunaError, match=f"line {second}: it repeats .* of line {first}\\."):
                lab.read_trace(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# note\nstep,layer,exprt\n", "line 2: no column is named expert"),
        ("step,layer,expert,Step\n", "two columns named step"),
        ("step,layer,expert\n\n", "line 1: no rows"),
        ("# a\nstep,layer,expert\n# b\n0,0,1\n0,x,1\n", r"line 5, column 2 \(layer\): 'x'"),
        *(
            (f"step,layer,expert\n0,0,1\n{row}\n", r"line 3, column 1 \(step\)")
            for row in ("#REF!,0,2", '"#N/A",0,2', "#REF!,#REF!,#REF!", "#DIV/0!,,", "#¡VALOR!", "####,0,2", ",#NV,2")
        ),
        ("step,layer,expert\n0,0\n", r"line 2, column 3 \(expert\): ''"),
        ("step,layer,expert\n0,0,1\x002\n", "line 2, column 3"),
        ("step,layer,expert\n0,0,-1\n", "line 2, column 3"),
        ("step,layer,expert\n0,0,1.5\n", "line 2, column 3"),
        ("step,layer,expert\n0,0,1.000\n", "line 2, column 3"),  # one, or a thousand?
        ("step,layer,expert\n0,99999,1\n", "line 2, column 2.*0 to 1023"),
        ("step,layer,expert\n0,0,1,2\n", "line 2, column 4"),
        ('step,layer,expert,note\n0,0,1,"open\n1,0,1,\n', "line 2: a quote is not closed"),
        ("step,layer,expert\n0,1000,16000\n", "the limit is"),
        ("step,layer,expert,phase\n0,0,1,warm\n", r"line 2, column 4 \(phase\)"),
        ("step,layer,expert,weight\n0,0,1,nan\n", r"line 2, column 4 \(weight\)"),
        pytest.param("step,layer,expert\n" + "1" * 200_000, "line 2: over the limit of 100,000 char", id="a long line"),
        pytest.param("step,layer,expert\n" + "0,0,1\n" * 50, "line 21: over the limit of 20 lines", id="many lines"),
    ],
)
def test_a_malformed_csv_names_its_line_and_column(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(trace_csv, "MAX_LINES", 20)
    (tmp_path / "t").write_text(text)
    with pytest.raises(LagunaError, match=message):
        lab.read_trace(tmp_path / "t")


@pytest.mark.parametrize("name", ["t.trace", "t.csv.gz"])
def test_damaged_bytes_give_a_laguna_error(recorded, tmp_path, name):
    path, chance, refused = tmp_path / name, random.Random(0), 0
    lab.write_trace(recorded, path)
    data = path.read_bytes()
    for _ in range(150):
        at = chance.randrange(len(data))
        path.write_bytes(
            data[:at] + chance.choice([b"", bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]])
        )
        try:
            assert events(lab.read_trace(path)) == events(recorded)
        except LagunaError:
            refused += 1
    assert refused > 100


def test_inconsistent_traces_replay_or_give_a_laguna_error(tmp_path):
    with np.load(tiny.DATA / "trace-v1.trace") as archive:
        good = dict(archive)
    chance, refused = random.Random(0), 0
    for _ in range(300):
        arrays, name = dict(good), chance.choice([*good, *["about"] * 9])
        if name == "about":
            mutate(about := json.loads(good[name].tobytes()), chance.choice)
            arrays[name] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        else:
            array = good[name]
            arrays[name] = chance.choice([array[1:], array[:0], array * 99, array - 9, array[None], np.array([None])])
        np.savez(tmp_path / "t.npz", **arrays)
        try:
            lab.simulate(tmp_path / "t.npz", "belady", prefetch=True)
        except LagunaError:
            refused += 1
    assert 150 < refused < 300


@pytest.mark.skipif(WINDOWS, reason="Windows has no modes")
@pytest.mark.parametrize("name", ["t.trace", "t.csv"])
def test_a_new_trace_is_private_and_an_old_one_keeps_its_mode(recorded, tmp_path, name):
    lab.write_trace(recorded, path := tmp_path / name)
    assert path.stat().st_mode & 0o777 == 0o600
    for mode in (0o600, 0o644):
        path.chmod(mode)
        lab.write_trace(recorded, path)
        assert path.stat().st_mode & 0o777 == mode


def test_a_failed_write_keeps_the_old_file(recorded, tmp_path, monkeypatch):
    def disk_full(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "t").write_text("old")
    monkeypatch.setattr(np, "savez_compressed", disk_full)
    with pytest.raises(LagunaError, match="No space left"):
        lab.write_trace(recorded, tmp_path / "t")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
