"""The precisions of `--fast`, and a tied head that gets a precision of its own."""

from dataclasses import replace

import numpy as np
import pytest

import laguna_lab
from laguna_lab.weights.checkpoints.families import spec_from_config
from laguna_lab.weights.checkpoints.shapes import SHAPES, shape_spec
from laguna_lab.weights.container.derived import derived_manifest
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.precision import AS_FOUND, Choice, follows, new_manifest
from . import tiny

FAST = Choice(fast=True)
GRANITE = spec_from_config(tiny.CONFIGS["granite"])  # its head is tied
S = shape_spec("laguna-s", 2)


def fast_manifest(parent):
    return derived_manifest(parent, FAST)


def planned(spec, choice):
    return new_manifest(spec, choice, {})


@pytest.mark.parametrize("name", [*SHAPES, *tiny.CONFIGS])
def test_fast_narrows_dense_matrices_and_nothing_else(name):
    spec = shape_spec(name) if name in SHAPES else spec_from_config(tiny.CONFIGS[name])
    default, fast = planned(spec, AS_FOUND), planned(spec, FAST)
    assert fast.precision == fast_manifest(default).precision == fast_manifest(fast).precision
    assert fast.token_bytes < default.token_bytes
    assert fast.records == default.records
    for each, matrix in default.matrices.items():
        assert fast.matrices[each].nbytes <= matrix.nbytes
        if each == "embedding" or matrix.precision == "f32" or spec.drafts_only(each):
            assert fast.matrices[each] == matrix
    assert follows(fast.spec, fast.precision, FAST)
    assert not follows(default.spec, default.precision, FAST)


@pytest.mark.parametrize("narrow", ["q4_k", "iq4_xs", "int4", "int3", "q5_k"])
def test_fast_leaves_what_is_narrow_already(narrow):
    spec = replace(S, tied_head=True)
    manifest = planned(spec, AS_FOUND)
    manifest = replace(
        manifest, precision={name: "f32" if each == "f32" else narrow for name, each in manifest.precision.items()}
    )
    assert (fast_manifest(manifest).precision, fast_manifest(manifest).spec) == (manifest.precision, spec)
    assert follows(spec, manifest.precision, FAST)


def test_fast_narrows_a_stack_by_its_sections():
    manifest, name = planned(S, AS_FOUND), "layers.1.attention.qkv"
    manifest = replace(manifest, precision=manifest.precision | {name: "int6,q4_k,q5_k"})
    assert fast_manifest(manifest).precision[name] == "int4,q4_k,q5_k"


@pytest.mark.parametrize(
    ("choice", "out", "head"),
    [
        (Choice(dense="int8", fast=True), "int8", "int8"),
        (Choice(dense="int6", fast=True), "int6", "int6"),
        (Choice(dense="int3", fast=True), "int3", "int4"),
        (Choice(dense="int4"), "int4", "int8"),
        (Choice(patterns={"head": "int8"}, fast=True), "int4", "int8"),
        (Choice(patterns={"*.out": "f32"}, fast=True), "f32", "int4"),
        (Choice("int3", patterns={"head": "int6"}), "int8", "int6"),
    ],
)
@pytest.mark.parametrize("spec", [S, GRANITE], ids=["untied", "tied"])
def test_the_users_flags_win(spec, choice, out, head):
    manifest = planned(spec, choice)
    precision = manifest.precision
    assert (precision["layers.1.attention.out"], precision.get("head", precision["embedding"])) == (out, head)
    assert manifest.spec.tied_head == (spec.tied_head and head == precision["embedding"])
    assert follows(manifest.spec, precision, choice)
    assert follows(spec, planned(spec, AS_FOUND).precision, choice) == ((out, head) == ("int8", "int8"))


@pytest.mark.parametrize("patterns", [{"embedding": "f32"}, {"*": "int8", "embedding": "f32"}])
def test_a_tied_head_follows_the_embedding_unless_it_is_named(patterns):
    assert planned(GRANITE, Choice(patterns=patterns)).spec == GRANITE


def test_a_head_that_is_stored_apart_has_the_embeddings_weights(checkpoint, tmp_path):
    logits = []
    for name in ("head", "embedding"):  # the second keeps the head tied
        folder = laguna_lab.convert(checkpoint("granite"), tmp_path / name, "f32", "f32", precision={name: "int8"})
        assert Manifest.read(folder).spec.tied_head == (name == "embedding")
        with laguna_lab.load(folder) as model:
            logits.append(model.logits([1, 5, 9]))
    np.testing.assert_allclose(*logits, atol=0.03 * np.ptp(logits[1]))
