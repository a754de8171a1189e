"""The CPU provider as a GPU that the GPU check runs on, and faults to put into it on purpose."""

import copy
from dataclasses import replace

import onnx
from onnx import helper

from laguna_lab.backends.onnx import kv_cache, targets
from laguna_lab.backends.onnx.binding import FixedBinding
from laguna_lab.backends.onnx.decoder import OnnxDecoder
from . import exports


def as_a_gpu(monkeypatch, *names):
    """These targets keep their names, so they are checked. The CPU's fixed bindings count as CUDA graphs."""
    for name in names:
        monkeypatch.setitem(targets.TARGETS, name, replace(targets.TARGETS[name], platform="cpu", compute="f32"))
    monkeypatch.setattr(OnnxDecoder, "cuda_graphs", property(lambda self: self.devices[0].replays))


def set_attribute(folder, op, name, change, only=""):
    """In every node of `op`, in the graphs whose weights file starts with `only`."""

    def edit(graph):
        files = [entry.value for each in graph.initializer for entry in each.external_data if entry.key == "location"]
        for node in graph.node:
            if node.op_type == op and files[0].startswith(only):
                values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
                values[name] = change(values.get(name))
                del node.attribute[:]
                node.attribute.extend(helper.make_attribute(*item) for item in values.items())

    exports.edit_graphs(folder, edit)


def raw_bytes_as_sm80(folder, only=""):
    set_attribute(folder, "QMoE", "weights_prepacked", lambda _: 1, only)


def window(folder, change):
    set_attribute(folder, "GroupQueryAttention", "local_window_size", change)


def chunks_attend_from_0(monkeypatch):
    """As MIGraphX's GroupQueryAttention does: a prefill takes its first token for the cache's first row."""
    positions = kv_cache.DeviceKVCache._positions

    def wrong(self, step, rows):
        return positions(self, step, rows._replace(first=step.start) if step.count > 1 else rows)

    monkeypatch.setattr(kv_cache.DeviceKVCache, "_positions", wrong)


def next_token_is_visible(monkeypatch):
    """For the rocm graphs, whose mask is an input."""
    inputs = kv_cache._gather_inputs

    def wrong(*arguments):
        right = inputs(*arguments)
        return right | {"query_rows": (right["query_rows"] + 1).clip(max=right["query_rows"].max())}

    monkeypatch.setattr(kv_cache, "_gather_inputs", wrong)


def graph_replays_a_stale_length(monkeypatch):
    enqueue = FixedBinding._enqueue

    def wrong(self):
        lengths = {name: view for name, view in self._inputs.items() if name.endswith("last_row")}
        if self._replay:
            for name, captured in vars(self).setdefault("captured", copy.deepcopy(lengths)).items():
                lengths[name][...] = captured
        enqueue(self)

    monkeypatch.setattr(FixedBinding, "_enqueue", wrong)


def round_to_bfloat16(folder):
    """Round what goes into and comes out of the products and attention, as the cuda target does."""
    rounded_inputs = {"MatMulNBits": 1, "QMoE": 2, "GroupQueryAttention": 3}

    def rounding(value, result):
        yield helper.make_node("Cast", [value], [f"{result}~"], f"{result}~", to=onnx.TensorProto.BFLOAT16)
        yield helper.make_node("Cast", [f"{result}~"], [result], f"{result}~~", to=onnx.TensorProto.FLOAT)

    def edit(graph):
        nodes = []
        for node in [onnx.NodeProto.FromString(each.SerializeToString()) for each in graph.node]:
            for place in range(rounded_inputs.get(node.op_type, 0)):
                nodes += rounding(node.input[place], name := f"{node.name}/input {place}")
                node.input[place] = name
            nodes.append(node)
            if node.op_type in rounded_inputs:
                nodes += rounding(name := f"{node.name}/unrounded", node.output[0])
                node.output[0] = name
        del graph.node[:]
        graph.node.extend(nodes)

    exports.edit_graphs(folder, edit)
