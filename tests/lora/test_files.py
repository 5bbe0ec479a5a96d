import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxinfer import InputError, JaxinferWarning, LoRA, ModelError, UnsupportedError, errors, load_model
from jaxinfer.lora.adapter import digest
from tests.lora.fixtures import DATA, FAMILIES, WEIGHTS, edited, trained
from tests.tiny_models import GOLDEN, read_raw_gguf, write_raw_gguf

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def model():
    return load_model(FAMILIES / "smollm3")


def updates(adapter):
    """What each matrix gains."""
    return {
        (group.module, layer): group.alpha / group.rank * np.float64(b) @ np.float64(a)
        for group in adapter.factors.values()
        for layer, a, b in zip(group.layers, np.asarray(group.a), np.asarray(group.b), strict=True)
    }


def assert_same(first, second, tolerance=1e-6):
    first, second = updates(first), updates(second)
    assert first.keys() == second.keys()
    for key, update in first.items():
        np.testing.assert_allclose(second[key], update, atol=tolerance, err_msg=str(key))


def test_saving_gives_the_files_that_peft_and_the_converter_have_read(tmp_path):
    LoRA.load(DATA / "smollm3").save(tmp_path / "new")
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["adapter_config.json", WEIGHTS]
    for path in (tmp_path / "new").iterdir():
        assert path.read_bytes() == (DATA / "version-1" / path.name).read_bytes()
    assert_same(LoRA.load(DATA / "version-1"), LoRA.load(DATA / "smollm3"))


@pytest.mark.parametrize(("name", "base"), [("version-1", "smollm3.gguf"), ("lfm2", "lfm2")])
def test_a_converted_adapter_equals_its_folder(name, base, tmp_path):
    with pytest.raises(InputError, match=r"LoRA.load\(path, model\)"):
        LoRA.load(DATA / f"{name}.gguf").save(tmp_path)
    LoRA.load(DATA / f"{name}.gguf", load_model(FAMILIES / base)).save(tmp_path)
    assert_same(LoRA.load(tmp_path), LoRA.load(DATA / name))


def test_reordered_value_heads_survive_the_way_from_gguf_to_peft():
    model = load_model(FAMILIES / "qwen35.gguf")
    as_stored, as_peft = LoRA.load(DATA / "qwen35.gguf"), LoRA.load(DATA / "qwen35.gguf", model)
    assert not np.array_equal(as_stored.factors["ssm_out"].a, as_peft.factors["linear_attn.out_proj"].a)
    banks = jax.jit(lambda *adapters: [adapter.bank_for(model.block) for adapter in adapters])(as_stored, as_peft)
    jax.tree.map(np.testing.assert_array_equal, *banks)


def test_a_new_adapter_changes_nothing_and_comes_back_exactly(model, tmp_path):
    fresh = LoRA.init(model, 3, key=jax.random.key(0), alpha=0.1, targets=["q_proj", "attn_output"])
    assert {key: update.any() for key, update in updates(fresh).items()} == {
        (f"self_attn.{name}_proj", layer): False for name in "qo" for layer in range(4)
    }
    assert np.abs(fresh.factors["self_attn.q_proj"].a).max() == pytest.approx(64**-0.5, rel=0.02)
    adapter = trained(fresh, 0)
    adapter.save(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, LoRA.load(tmp_path / "adapter_config.json"), adapter)
    assert digest(LoRA.load(tmp_path)) == digest(adapter) != digest(trained(fresh, 1))
    config = json.loads((tmp_path / "adapter_config.json").read_bytes())
    assert (config["r"], config["lora_alpha"]) == (3, 0.1)


def test_files_as_people_save_them(tmp_path):
    original = LoRA.load(DATA / "smollm3")
    named = edited(tmp_path, tensors=lambda all: {k.replace(".weight", ".default.weight"): v for k, v in all.items()})
    text = (named / "adapter_config.json").read_text()
    for encoding in "utf-8-sig", "utf-16":
        (named / "adapter_config.json").write_text(text, encoding=encoding)
        assert_same(LoRA.load(named), original)
    narrow = edited(tmp_path, tensors=lambda all: {k: v.astype(ml_dtypes.bfloat16) for k, v in all.items()})
    assert_same(LoRA.load(narrow), original, 5e-3)


def test_an_image_encoders_part_is_left_out_with_a_warning(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    with pytest.warns(JaxinferWarning, match="image or audio encoder"):
        assert len(LoRA.load(DATA / "gemma3-multimodal").factors) == 3


def with_tensor(name, shape=(2, 64), value=0.0):
    return {"tensors": lambda tensors: tensors | {name: np.full(shape, value, np.float32)}}


def renamed(old, new):
    return {"tensors": lambda tensors: {name.replace(old, new): values for name, values in tensors.items()}}


def without(part):
    return {"tensors": lambda tensors: {name: values for name, values in tensors.items() if part not in name}}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *(
            ({key: value}, UnsupportedError, key)
            for key, value in {
                "use_dora": True,
                "modules_to_save": ["lm_head"],
                "bias": "all",
                "lora_bias": True,
                "layer_replication": [[0, 2]],
                "target_parameters": ["mlp.experts.down_proj"],
                "trainable_token_indices": [5],
                "alora_invocation_tokens": [5],
                "init_lora_weights": "pissa",
                "peft_type": "IA3",
                "some_later_method": {"on": True},
            }.items()
        ),
        (with_tensor("base_model.model.lm_head.lora_A.weight"), UnsupportedError, "lm_head"),
        (with_tensor("base_model.model.model.embed_tokens.lora_embedding_A"), UnsupportedError, "embed_tokens"),
        (renamed("mlp.gate_proj", "mlp.experts.0.gate_proj"), UnsupportedError, r"experts\.0\.gate_proj"),
        (renamed("gate_proj", "gate_up_proj"), ModelError, "gate_up_proj, which this model does not have"),
        (renamed("layers.3.", "layers.4."), ModelError, r"layers\.4.*another model"),
        (without("layers.3."), ModelError, "ends at layer 2, and this model has 4"),
        (with_tensor(f"{Q}.lora_A.weight", (2, 32)), ModelError, r"\(64, 32\).*another model"),
        (with_tensor(f"{Q}.lora_A.weight", value=np.nan), ModelError, "NaN"),
        (without("0.self_attn.q_proj.lora_B"), ModelError, "only one of the two"),
        (without("lora"), ModelError, "no LoRA matrices"),
        ({"r": 5}, ModelError, "not from one adapter"),
        ({"lora_alpha": "8"}, ModelError, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, ModelError, "regular expressions"),
        ({"rank_pattern": {"(a{9999}){9999}": 1}}, ModelError, "too many repeats"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(model, tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        LoRA.load(edited(tmp_path, **change), model)


@pytest.mark.parametrize(
    ("keys", "name", "error", "message"),
    [
        ({"general.architecture": "llama"}, None, ModelError, "architecture 'llama'"),
        ({"adapter.alora.invocation_tokens": [3]}, None, UnsupportedError, "alora"),
        ({"adapter.type": "control"}, None, UnsupportedError, r"adapter\.type"),
        ({}, "token_embd.weight.lora_a", UnsupportedError, "token_embd"),
        ({}, "blk.0.attn_norm.weight", UnsupportedError, "attn_norm"),
    ],
)
def test_a_gguf_that_does_not_fit_is_refused_by_name(model, tmp_path, keys, name, error, message):
    own_keys, tensors = read_raw_gguf(DATA / "version-1.gguf")
    extra = {name: next(iter(tensors.values()))} if name else {}
    with pytest.raises(error, match=message):
        LoRA.load(write_raw_gguf(tmp_path / "adapter.gguf", own_keys | keys, tensors | extra), model)


def test_a_gguf_without_alpha_has_the_scale_one(tmp_path):
    keys, tensors = read_raw_gguf(DATA / "version-1.gguf")
    del keys["adapter.lora.alpha"]
    adapter = LoRA.load(write_raw_gguf(tmp_path / "adapter.gguf", keys, tensors))
    assert {(group.rank, group.alpha) for group in adapter.factors.values()} == {(1, 1), (2, 2), (9, 9)}


def test_mistakes_are_named(model, tmp_path):
    adapter, key = LoRA.load(DATA / "smollm3"), jax.random.key(0)
    newer, pickled = edited(tmp_path / "newer"), edited(tmp_path / "pickled")
    save_file(load_file(newer / WEIGHTS), newer / WEIGHTS, {"jaxinfer.format_version": "2"})
    (pickled / WEIGHTS).rename(pickled / "adapter_model.bin")
    diverged = jax.tree.map(lambda x: np.asarray(x) * np.nan, adapter)
    for mistake, error, message in [
        (lambda: LoRA.load(newer), UnsupportedError, "newer jaxinfer"),
        (lambda: LoRA.load(pickled), UnsupportedError, "as safetensors"),
        (lambda: LoRA.load(tmp_path / "absent"), ModelError, "does not exist"),
        (lambda: LoRA.load(FAMILIES / "smollm3"), ModelError, "not a LoRA adapter"),
        (lambda: LoRA.load(GOLDEN / "qwen2-q4_0.gguf"), ModelError, "not an adapter"),
        (lambda: LoRA.load(model), InputError, "a PEFT folder"),
        (lambda: model.with_lora(LoRA.load(DATA / "qwen35")), ModelError, "another model"),
        (lambda: model.with_lora("adapter"), InputError, "LoRA.load"),
        (lambda: LoRA.init(model, 0, key=key), InputError, "rank=0"),
        (lambda: LoRA.init(model, key=0), InputError, "random key"),
        (lambda: LoRA.init(model, key=key, alpha=-1), InputError, "alpha=-1"),
        (lambda: LoRA.init(model, key=key, targets="lm_head"), InputError, "lm_head.*self_attn.q_proj"),
        (lambda: LoRA.init("model.gguf", key=key), InputError, "load_model"),
        (lambda: adapter.save(shutil.copytree(FAMILIES / "smollm3", tmp_path / "model")), InputError, "holds a model"),
        (lambda: adapter.save(newer / WEIGHTS), InputError, "cannot write"),
        (lambda: diverged.save(newer), InputError, "not saved"),
    ]:
        with pytest.raises(error, match=message):
            mistake()
