"""Which draft `speculate` stands for, and what is refused. No weight is read."""

import json
import shutil
import warnings
from contextlib import suppress
from dataclasses import replace

import pytest

from jaxinfer import LLM, CapacityError, InputError, JaxinferWarning, ModelError, UnsupportedError
from jaxinfer.backends.dispatch import Backend
from jaxinfer.engine.drafts.planning import DraftPlanner
from jaxinfer.loaders.open import describe
from jaxinfer.planner.budget import GIB
from jaxinfer.planner.planning import Machine, Options
from jaxinfer.sources.resolve import resolve
from jaxinfer.tools.convert import convert
from tests.drafts.pairs import DATA, LOOPED, NANBEIGE_DSPARK, edited_folder, five_layers
from tests.models import test_families
from tests.models.test_settings import ODD_VALUES
from tests.tiny_models import GOLDEN, read_raw_gguf, write_raw_gguf

ROOMY = Machine(True, GIB, 0)
NESTED = json.loads((DATA / "dspark" / "config.json").read_bytes())["dflash_config"]
PLAIN_QWEN = test_families.DATA / "qwen35.gguf"


def choose(target, speculate="auto", machine=ROOMY, backend="cpu", **options):
    described = describe(target)
    options = Options(**options).checked(described.config)
    return DraftPlanner(described, None, Backend(backend), options, machine).plan(speculate)


def edited_gguf(name, path, keys=None, renamed=None, keep=lambda name: True):
    own, tensors = read_raw_gguf(DATA / f"{name}.gguf")
    tensors = {(renamed or {}).get(name, name): tensor for name, tensor in tensors.items() if keep(name)}
    return write_raw_gguf(path, own | (keys or {}), tensors)


@pytest.mark.parametrize(
    ("keys", "renamed", "message"),
    [
        ({}, {"markov_w1.weight": "selector_hidden.weight"}, "a DFlash2 draft"),
        ({}, {"conf_proj.weight": "joint_proj.weight"}, "recurrent head"),
        ({}, {"conf_proj.bias": "d2t"}, "reduced vocabulary"),
        ({}, {"conf_proj.bias": "blk.0.attn_sinks.weight"}, "attention sinks"),
        ({}, {"conf_proj.bias": "blk.0.post_ffw_norm.weight"}, "blk.0.post_ffw_norm.weight"),
        ({"dflash.lilicorr.hidden_size": 8}, {}, "LiliCorr"),
        ({"dflash.attention.kv_lora_rank": 8}, {}, "MLA"),
        ({"dflash.hyper_connection.count": 4}, {}, "hyper-connections"),
        ({"dflash.attention.sliding_window": 64}, {}, "sliding window"),
        ({"dflash.logit_scale": 2.0}, {}, "dflash.logit_scale"),
        ({"dflash.final_logit_softcapping": 30.0}, {}, "dflash.final_logit_softcapping"),
        ({"dflash.rope.dimension_sections": [8, 8, 0, 0]}, {}, "dimension_sections"),
        ({"dflash.target_layers": [1, 3, 6]}, {}, "before or after the norm"),
        ({"general.architecture": "eagle3"}, {}, "'eagle3'; the trained drafts that jaxinfer runs are"),
        ({"general.architecture": "gemma4-assistant"}, {}, "'gemma4-assistant'; the trained drafts"),
    ],
)
def test_a_variant_in_a_gguf_is_refused_by_name(keys, renamed, message, tmp_path):
    with pytest.raises(UnsupportedError, match=message):
        choose(LOOPED, edited_gguf("dspark", tmp_path / "d.gguf", keys, renamed))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "LlamaForCausalLMEagle3"),
        ({"dflash_config": NESTED | {"markov_head_type": "rnn"}}, "markov_head_type"),
        ({"dflash_config": NESTED | {"attention_value_scale": 0.7}}, "attention_value_scale"),
        ({"dflash_config": NESTED | {"use_swa": True}}, "use_swa"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "sliding window"),
        ({"draft_vocab_size": 100}, "reduced vocabulary"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"transformer_layer_config": {"hidden_size": 64}}, "speculators"),
    ],
)
def test_a_variant_in_a_folder_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises(UnsupportedError, match=message):
        choose(LOOPED, edited_folder("dspark", tmp_path / "d", **settings))


def test_a_draft_for_another_model_is_refused(tmp_path):
    words = [f"w{n}" for n in range(320)]
    worded = edited_gguf("looped", tmp_path / "t.gguf", {"tokenizer.ggml.tokens": words})
    drafts = [
        edited_gguf("dspark", tmp_path / f"{n}.gguf", {"tokenizer.ggml.tokens": tokens})
        for n, tokens in enumerate(([*words[:-2], "[PAD]", "[PAD]"], words[::-1]))
    ]
    assert choose(worded, drafts[0]).trained
    for target, draft, why in (
        (worded, drafts[1], "320 of its tokens are not this model's"),
        (PLAIN_QWEN, DATA / "dspark.gguf", "its target_layers has 5, and this model runs 4 layers"),
        (PLAIN_QWEN, DATA / "dspark", "its num_target_layers is 6"),
        (
            GOLDEN / "nanbeige-q4_k_m.gguf",
            edited_gguf("dflash", tmp_path / "d.gguf", {"dflash.target_layers": [0, 1]}),
            "a width of 64",
        ),
        (LOOPED, edited_folder("dspark", tmp_path / "d", vocab_size=999), "a vocabulary of 999 tokens"),
        (LOOPED, DATA / "qwen35.gguf", "it belongs to a qwen35"),
    ):
        with pytest.raises(InputError, match=f"is a draft for another model: .*{why}"):
            choose(target, draft)


def test_a_draft_is_no_model_and_needs_one_device():
    with pytest.raises(UnsupportedError, match="cannot run alone"):
        LLM(DATA / "dspark.gguf")
    for where in ({"kv_placement": "host"}, {"device_layers": 1}, {"machine": replace(ROOMY, devices=2)}):
        with pytest.raises(UnsupportedError, match="needs the whole model and its cache on one device"):
            choose(LOOPED, DATA / "dspark", **where)


def test_any_odd_setting_is_accepted_or_named(tmp_path):
    config = json.loads((DATA / "dspark" / "config.json").read_bytes())
    folder, refused = shutil.copytree(DATA / "dspark", tmp_path / "d"), 0
    for key in ("architectures", "block_size", "dflash_config", "markov_rank", "num_target_layers", *NESTED):
        for value in ODD_VALUES:
            changed = {"dflash_config": NESTED | {key: value}} if key in NESTED else {key: value}
            (folder / "config.json").write_text(json.dumps(config | changed))
            try:
                choose(LOOPED, folder)
            except (InputError, ModelError, UnsupportedError):
                refused += 1
    assert refused > 5 * len(ODD_VALUES)


@pytest.mark.parametrize("name", ["qwen35", "qwen35.gguf", "qwen35moe.gguf"])
def test_auto_takes_the_models_own_head_where_verifying_pays(name):
    assert choose(DATA / name).trained.drafter.name == "MTP"
    assert not any(choose(DATA / name, mode).trained for mode in ("lookup", "off"))
    assert not choose(DATA / name, backend="xla").trained


def test_a_head_may_have_a_file_of_its_own(tmp_path):
    head = edited_gguf("qwen35", tmp_path / "mtp-q.gguf", keep=lambda name: name.startswith(("blk.4.", "token_embd")))
    assert choose(PLAIN_QWEN, head).trained.drafter.name == "MTP"


def test_convert_says_that_it_leaves_the_head_out(tmp_path):
    with pytest.warns(JaxinferWarning, match="leaves out any draft head"):
        converted = convert(DATA / "qwen35.gguf", tmp_path / "m.gguf")
    assert not choose(converted).trained and choose(converted, DATA / "qwen35.gguf").trained


def test_a_model_without_its_head_loads_quietly(tmp_path):
    folder = edited_folder("qwen35", tmp_path / "m", lambda old: {k: v for k, v in old.items() if "mtp" not in k})
    with warnings.catch_warnings(action="error"):
        assert not choose(folder).trained and not choose(PLAIN_QWEN).trained
        assert not choose(folder, kv_placement="host", context=512).trained
    with pytest.raises(ModelError, match="setting, but not its weights"):
        choose(folder, folder)


def test_auto_says_why_it_leaves_a_head_out(tmp_path):
    path = shutil.copy(DATA / "qwen35.gguf", tmp_path / "m.gguf")  # a name that has not been warned of
    damaged = edited_gguf("qwen35", tmp_path / "d.gguf", keep=lambda name: "enorm" not in name)
    least = {"max_batch": 1, "kv_cache": "f16", "context": 512}
    tight = Machine(True, choose(path, "off", **least).plan.device["weights"], 0)
    while not choose_or_none(path, tight, **least):
        tight = replace(tight, device_bytes=tight.device_bytes + 50_000)
    for model, options, why in (
        (path, {"machine": tight, **least}, "no room for 512 tokens of f16 cache"),
        (path, {"kv_placement": "host", "context": 512}, "on the host"),
        (damaged, {}, "its draft head lacks the tensor"),
    ):
        with pytest.warns(JaxinferWarning, match=f"draft head of .* is not used: .*{why}"):
            assert not choose(model, **options).trained


def test_auto_takes_no_context_or_batch_for_a_head(tmp_path):
    path, outcomes = shutil.copy(DATA / "qwen35.gguf", tmp_path / "tight.gguf"), set()
    roomy = choose(path, path, max_batch=4).plan
    for spare in range(-roomy.device["cache"], 1, roomy.device["cache"] // 12):
        machine = Machine(True, roomy.device_bytes + spare, 0)
        alone = choose(path, "off", machine, max_batch=4, kv_cache="f16").plan
        with warnings.catch_warnings(action="ignore"):
            auto = choose(path, "auto", machine, max_batch=4, kv_cache="f16")
        outcomes.add(bool(auto.trained))
        assert (auto.plan.max_context, auto.plan.max_batch) == (alone.max_context, alone.max_batch)
    assert outcomes == {False, True}


def test_a_small_model_leaves_the_context_whole_at_the_price_of_the_cache_type(tmp_path):
    """SmolLM2's sizes, and the plan that they have always had, on which saved prefixes depend."""
    for name, width, inner, heads, kv_heads, layers in ("1.7B", 2048, 8192, 32, 32, 24), ("135M", 576, 1536, 9, 3, 30):
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads, "head_dim": 64}
        sizes |= {"num_key_value_heads": kv_heads, "num_hidden_layers": layers, "vocab_size": 49152}
        five_layers(
            tmp_path / name, model_type="llama", max_position_embeddings=8192, tie_word_embeddings=True, **sizes
        )
    target = describe(tmp_path / "1.7B", quantize="q4_k_m")
    planner = DraftPlanner(target, "q4_k_m", Backend("cpu"), Options(), Machine(True, 9 * GIB // 4, 0))
    with warnings.catch_warnings(action="ignore"):
        plan = planner.plan(tmp_path / "135M").plan
    assert (plan.kv_cache, plan.max_context) == ("q4", 8192)


@pytest.mark.parametrize("options", [{"max_batch": 4}, {"kv_cache": "q4"}])
def test_a_plan_has_room_to_verify_four_blocks(options, tmp_path):
    draft = five_layers(tmp_path / "d", **NANBEIGE_DSPARK)
    chosen = choose(DATA.parent / "nanbeige", draft, Machine(True, 20 * GIB, 0), **options)
    assert chosen.plan.sizes.logit_rows == 4 * (7 + 1)


def choose_or_none(path, machine, **options):
    with suppress(CapacityError):
        return choose(path, "off", machine, **options)


def test_a_draft_keeps_the_cache_type_unless_the_context_forbids_it(tmp_path):
    draft, machine = five_layers(tmp_path / "d", **NANBEIGE_DSPARK), Machine(True, 14 * GIB, 0)
    model = DATA.parent / "nanbeige"
    alone, plan = (choose(model, speculate, machine).plan for speculate in ("off", draft))
    assert alone.kv_cache == plan.kv_cache == "f16" and plan.max_context < 32_768 <= alone.max_context
    with pytest.warns(JaxinferWarning, match="the cache is q8 instead of f16"):
        assert choose(model, draft, machine, context=32_768).plan.max_context == 32_768


def test_nothing_is_downloaded_for_a_draft_that_is_refused(tmp_path):
    fetched, target = [], describe(LOOPED)
    planner = DraftPlanner(target, None, Backend("cpu"), Options(), ROOMY, lambda s: fetched.append(s) or resolve(s))
    with pytest.raises(InputError):
        planner.plan(edited_folder("dspark", tmp_path / "d", num_target_layers=9))
    assert not fetched and planner.plan(DATA / "dspark").trained.source.files
