"""A wrong detail in a draft changes no answer, so only its logits can show one. These are held to llama.cpp's."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.backends.storage import default_device
from jaxinfer.backends.widening import to_float32
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.loaders.assemble import assemble, assemble_draft
from jaxinfer.loaders.drafts import open_draft
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.taps import Tap
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.room import Room
from jaxinfer.scheduling.sequences import Sequence, Span
from jaxinfer.sources.resolve import resolve
from tests.drafts.pairs import DATA, target_of
from tests.ops.backends import OPERAND_BITS, slow
from tests.tiny_models import read_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*reference")  # the fixtures' narrow rows have no GPU kernels

# Of the RMS error in logits whose own RMS is 1 or more. The first is the families' bound for an f16 cache. The second
# allows eight roundings to 8 bits: of a q8 cache, or of a Pallas kernel's operands, which on a TPU have no more.
FINE, COARSE = 2e-3, 8 * 2.0**-8
guess = jax.jit(Decoder.guess)


def load(name, backend="auto", kv_cache="f16", **settings):
    backend, target = choose_backend(backend), target_of(name)
    kind = "f16" if backend.name in OPERAND_BITS else None  # a GPU would round what it multiplies by BF16 to that
    device, draft = default_device(backend), open_draft(resolve(DATA / name), describe(target), kind)
    model = assemble(open_checkpoint(target, quantize=kind), backend, progress=False)
    model = replace(model, draft=assemble_draft(draft, replace(draft.drafter, **settings), backend, device))
    rows = Room(4, 4) if model.config.rows else None
    sizes = Sizes(CACHE_FORMATS[kv_cache], 2, 32, 32, table_pages=3, device_pages=6, recurrent=rows)
    return Runner(Programs(model, sizes, device), model)


def rounds(runner, golden):
    """The draft's guesses in each round. Another sequence, a round ahead, comes first in every batch."""
    tokens, anchors, store = golden["tokens"].tolist(), golden["anchors"].tolist(), runner.sizes.new_store(False)
    sequences = Sequence(tokens), Sequence(tokens)

    def step(sequence, fed, kept):
        while store.copies:
            runner.copy_row(*store.copies.popleft())
        runner.forward([Span(sequence, sequence.computed, fed)])
        store.advance(sequence, sequence.computed + kept, sequence.computed + len(fed))

    def go_to(sequence, anchor):
        if first := sequence.computed:
            fed = tokens[first : first + 1 + min(int(golden["verified"]), store.draft_room(sequence))]
            assert store.back_up(sequence)
            step(
                sequence, [token ^ (at >= anchor) for at, token in enumerate(fed, first)], min(anchor - first, len(fed))
            )
        while fed := tokens[sequence.computed : anchor][:29]:  # the prompt, or what recurrent state has to repeat
            step(sequence, fed, len(fed))

    for sequence in sequences:
        store.attach(sequence, [])
        assert store.grow(sequence, len(tokens), store.total)
    for places in zip([*anchors[1:], anchors[-1] + 1], anchors, strict=True):
        for sequence, anchor in zip(sequences, places, strict=True):
            go_to(sequence, anchor)
        spans = [Span(each, each.computed, [tokens[each.computed]]) for each in sequences]
        guesses = guess(runner.model, runner.state, *runner._layout(spans, 2), np.int32(golden["logits"].shape[1]))
        yield jax.tree.map(lambda field: np.asarray(field[1, : golden["logits"].shape[1]]), guesses)


def errors(name, runner):
    """Of each guess's logits, and of any confidence. A guess after one that fell otherwise answers another question."""
    golden, in_logits, in_confidence = np.load(DATA / f"{name.removesuffix('.gguf')}.npz"), [], []
    for number, ours in enumerate(rounds(runner, golden)):
        theirs = golden["logits"][number]
        assert ours.tokens.tolist() == ours.logits.argmax(-1).tolist()
        compared = np.append(True, np.logical_and.accumulate(ours.tokens == theirs.argmax(-1))[:-1])
        in_logits += np.sqrt(np.mean((ours.logits - theirs) ** 2, -1))[compared].tolist()
        stated = golden["confidence"][number] if "confidence" in golden else jax.nn.softmax(theirs).max(-1)
        in_confidence += np.abs(ours.confidence - stated)[compared].tolist()
    return np.array(in_logits), np.array(in_confidence), len(in_logits) / golden["logits"][..., 0].size


def check(name, **options):
    runner = load(name, **options)
    is_coarse = runner.sizes.format.quantized or runner.model.backend.name in OPERAND_BITS
    in_logits, in_confidence, compared = errors(name, runner)
    print(f"{name}: {np.median(in_logits):.2g} in the median and {in_logits.max():.2g} at most, of {compared:.0%}")
    assert max(in_logits.max(), in_confidence.max()) < (COARSE if is_coarse else FINE)
    assert compared > 0.75


QUICK = ["dspark.gguf", "dflash.gguf", "qwen35.gguf"]
OTHERS = ["dspark", "dspark-causal", "dspark-causal.gguf", "dflash", "qwen35", "qwen35moe", "qwen35moe.gguf"]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=slow) for name in OTHERS)])
def test_logits_match_llama_cpps_over_rounds_with_partial_acceptance(name):
    check(name)


@pytest.mark.parametrize("name", ["dspark-causal", *(pytest.param(name, marks=slow) for name in ("dspark", "qwen35"))])
def test_with_a_quantized_cache(name):
    check(name, kv_cache="q8")


@slow
@pytest.mark.parametrize("backend", ["xla", "interpret", "interpret-mosaic", "interpret-tpu"])
@pytest.mark.parametrize(("name", "kv_cache"), [("dspark.gguf", "q8"), ("qwen35.gguf", "f16")])
def test_on_the_other_back_ends(name, kv_cache, backend):
    check(name, backend=backend, kv_cache=kv_cache)


def test_a_tap_before_the_norm_between_passes_does_not_match():
    assert open_draft(resolve(DATA / "dspark.gguf"), describe(target_of("dspark"))).drafter.taps[1] == Tap(1, 0)
    in_logits, *_ = errors("dspark.gguf", load("dspark.gguf", taps=(Tap(0, 1), Tap(0, 3), Tap(1, 2))))
    print(f"{in_logits.min():.2g} at least")
    assert in_logits.min() > COARSE


@pytest.mark.parametrize("name", ["dspark", "dspark-causal", "dflash", "qwen35", "qwen35moe"])
def test_a_folder_and_llama_cpps_conversion_of_it_are_the_same_draft(name):
    target = describe(target_of(name))
    folder, gguf = (open_draft(resolve(DATA / f"{name}{suffix}"), target) for suffix in ("", ".gguf"))
    assert (folder.drafter, folder.config, folder.tensors.keys()) == (gguf.drafter, gguf.config, gguf.tensors.keys())
    for tensor in gguf.tensors:
        ours, theirs = (to_float32(read_rows(each, tensor), each.tensors[tensor].format) for each in (folder, gguf))
        np.testing.assert_array_equal(ours, theirs, tensor)
