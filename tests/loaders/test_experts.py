"""The forms in which files keep experts, and damaged ones. tests/models/test_families.py checks their logits."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxinfer import InputError, ModelError, UnsupportedError
from jaxinfer.loaders import streaming
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.tools.convert import convert
from tests.models.test_families import DATA, values
from tests.tiny_models import read_raw_gguf, write_raw_gguf

EXPERT = "model.layers.1.mlp.experts"


def edited(tmp_path, name, change=None, **settings):
    folder = shutil.copytree(DATA / name, tmp_path / "m")
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | settings))
    if change:
        tensors = load_file(weights)
        change(tensors)
        save_file(tensors, weights)
    return folder


def assert_same_values(first, second):
    first, second = open_checkpoint(first), open_checkpoint(second)
    assert first.tensors == second.tensors
    for name in first.tensors:
        np.testing.assert_array_equal(values(first, name), values(second, name), name)


def test_a_gguf_may_fuse_gate_and_up(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 1)  # chunks of 128 rows, and six experts of 32
    keys, tensors = read_raw_gguf(DATA / "qwen3moe.gguf")
    (kind, gate), (_, up) = (tensors.pop(f"blk.1.ffn_{role}_exps.weight") for role in ("gate", "up"))
    tensors["blk.1.ffn_gate_up_exps.weight"] = kind, np.concatenate([gate, up], 1)
    assert_same_values(write_raw_gguf(tmp_path / "m.gguf", keys, tensors), DATA / "qwen3moe.gguf")
    tensors["blk.1.ffn_up_exps.weight"] = kind, up
    with pytest.raises(ModelError, match=r"ffn_up_exps\.weight in two forms"):
        describe(write_raw_gguf(tmp_path / "both.gguf", keys, tensors))


def test_a_folders_mxfp4_is_llama_cpps_and_stays_so_when_the_rest_is_quantized(tmp_path):
    folder = edited(tmp_path, "gpt-oss-mxfp4")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DATA / "gpt-oss" / file, folder)
    with pytest.warns(match="quantized already and stay"):
        ours = open_checkpoint(convert(folder, tmp_path / "m.gguf", quantize="q8_0"))
    theirs = open_checkpoint(DATA / "gpt-oss-mxfp4.gguf")
    assert ours.tensors == theirs.tensors
    for name in (name for name in theirs.tensors if "_exps" in name):
        np.testing.assert_array_equal(values(ours, name), values(theirs, name), name)
    (folder / "model.safetensors").unlink()
    assert describe(folder, quantize="q8_0").tensors == theirs.tensors  # as before a download


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen3moe", lambda t: t.pop(f"{EXPERT}.4.up_proj.weight"), r"lacks the tensor .*experts\.4\.up_proj"),
        ("qwen3moe", lambda t: t.update({f"{EXPERT}.2.up_proj.weight": np.ones((32, 64), "f4")}), "is F32.*imply BF16"),
        ("qwen3moe", lambda t: t.update({f"{EXPERT}.6.up_proj.weight": np.ones((32, 64), "f4")}), r"holds .*\.6\."),
        ("gpt-oss", lambda t: t.update({f"{EXPERT}.gate_up_proj": np.ones((6, 128, 64), "f4")}), r"\(6, 64, 128\)"),
        ("gpt-oss-mxfp4", lambda t: t.pop(f"{EXPERT}.down_proj_scales"), "lacks the tensor .*down_proj_scales"),
    ],
)
def test_damaged_experts_are_named(name, change, message, tmp_path):
    with pytest.raises((ModelError, UnsupportedError), match=message):
        describe(edited(tmp_path, name, change))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3moe", {"num_experts_per_tok": 7}, "from 1 to 6"),
        ("qwen3moe", {"moe_intermediate_size": 48}, "multiples of 32"),
        ("qwen3moe", {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
        ("gpt-oss", {"swiglu_limit": 9.0}, "swiglu_limit"),
        ("gpt-oss", {"layer_types": ["full_attention", "sliding_attention"]}, "even ones"),
    ],
)
def test_other_maths_is_refused_by_name(name, settings, message, tmp_path):
    with pytest.raises((ModelError, UnsupportedError), match=message):
        describe(edited(tmp_path, name, **settings))


def test_real_files_may_leave_out_what_no_layer_uses(tmp_path):
    keys, tensors = read_raw_gguf(DATA / "qwen35moe.gguf")
    del keys["qwen35moe.feed_forward_length"]
    want = describe(DATA / "qwen35moe.gguf").config.layer_specs
    assert describe(write_raw_gguf(tmp_path / "m.gguf", keys, tensors)).config.layer_specs == want
    assert describe(edited(tmp_path, "qwen35moe", intermediate_size=None)).config.layer_specs == want


def test_gpt_oss_does_not_round_yarns_blend_unless_its_file_says_so(tmp_path):
    keys, tensors = read_raw_gguf(DATA / "gpt-oss.gguf")
    del keys["gpt-oss.rope.scaling.yarn_truncate"]
    rope = json.loads((DATA / "gpt-oss" / "config.json").read_bytes())["rope_parameters"] | {"truncate": False}
    older, unrounded = (
        write_raw_gguf(tmp_path / "m.gguf", keys, tensors),
        edited(tmp_path, "gpt-oss", rope_parameters=rope),
    )
    assert describe(older).config == describe(unrounded).config != describe(DATA / "gpt-oss").config


def test_ollamas_qwen_states_a_dense_width_of_zero(tmp_path):
    keys, tensors = read_raw_gguf(DATA / "qwen35moe.gguf")
    keys |= {"qwen35moe.feed_forward_length": 0, "qwen35moe.norm_top_k_prob": True}
    assert_same_values(write_raw_gguf(tmp_path / "m.gguf", keys, tensors), DATA / "qwen35moe.gguf")
    with pytest.raises(UnsupportedError, match="norm_top_k_prob"):
        describe(write_raw_gguf(tmp_path / "other.gguf", keys | {"qwen35moe.norm_top_k_prob": False}, tensors))


@pytest.mark.filterwarnings("ignore::jaxinfer.JaxinferWarning")
def test_ollamas_gemma_has_its_own_names(tmp_path):
    keys, tensors = read_raw_gguf(DATA / "gemma4moe.gguf")
    renamed = {name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"): t for name, t in tensors.items()}
    assert renamed.keys() != tensors.keys()
    renamed["model.vision_tower.std_bias"] = tensors["output_norm.weight"]
    assert_same_values(write_raw_gguf(tmp_path / "m.gguf", keys, renamed), DATA / "gemma4moe.gguf")


def test_qwen3_coder_states_what_the_family_implies(tmp_path):
    folder = edited(tmp_path, "qwen3moe", use_qk_norm=True, qkv_bias=False, shared_expert_intermediate_size=0)
    assert describe(folder).config == describe(DATA / "qwen3moe").config


@pytest.mark.filterwarnings("ignore::jaxinfer.JaxinferWarning")
def test_gpt_oss_float_gguf_can_be_quantized_though_its_experts_are_mxfp4(tmp_path):
    folder = edited(tmp_path, "gpt-oss-mxfp4")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DATA / "gpt-oss" / file, folder)
    path = convert(convert(folder, tmp_path / "floats.gguf"), tmp_path / "m.gguf", quantize="q8_0")
    assert describe(path).tensors == describe(DATA / "gpt-oss-mxfp4.gguf").tensors
    with pytest.raises(InputError, match="quantized already"):
        convert(path, tmp_path / "twice.gguf", quantize="q4_0")
