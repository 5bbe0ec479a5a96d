"""From config.json and GGUF keys to a ModelConfig."""

import json
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from jaxinfer.errors import JaxinferError, JaxinferWarning, ModelError, UnsupportedError
from jaxinfer.models.gguf_config import spec_from_gguf, spec_to_gguf
from jaxinfer.models.hf_config import spec_from_hf
from jaxinfer.models.registry import FAMILIES
from tests.tiny_models import hf_config

NANBEIGE = json.loads((Path(__file__).parents[1] / "data" / "nanbeige" / "config.json").read_text())
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
ODD_VALUES = [None, -1, 0, 1, 0.5, 1e30, 10**400, math.nan, math.inf, "8", True, [], [[1]], {"a": 1}]


def from_hf(family="llama", **overrides):
    return spec_from_hf(hf_config(family, **overrides), "config.json")


def from_gguf(spec, **edits):
    return spec_from_gguf(spec_to_gguf(spec) | edits, spec.shapes(), spec.rope.divisors, "m.gguf")


def plain(theta, head_dim=128):
    return np.array([theta ** (-2 * pair / head_dim) for pair in range(head_dim // 2)])


def test_nanbeige():
    spec = spec_from_hf(NANBEIGE, "config.json")
    config, shapes = spec.config, spec.shapes()
    assert (config.head_dim, config.layers, config.kv_slots, config.norm_between_loops) == (
        128,
        22,
        44,
        True,
    )
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (201, 4_169_800_704)
    np.testing.assert_allclose(config.rope_frequencies, plain(7e7), rtol=1e-12)


def test_loop_counts():
    assert from_hf("nanbeige", loop_loss_weights=[0.1, 0.2]).config.num_loops == 3
    assert not from_hf("nanbeige", skip_loop_final_norm=True).config.norm_between_loops
    assert from_hf("nanbeige", enable_mhc=False, num_residual_streams=4, mhc_sinkhorn_iterations=20).config.layers == 2
    assert from_hf("ouro").config.num_loops == 3


def test_llama3_scaling():
    def divisor(wavelength):
        if not 8192 / 4 <= wavelength <= 8192:
            return 1 if wavelength < 8192 / 4 else 8
        smooth = (8192 / wavelength - 1) / 3
        return 1 / ((1 - smooth) / 8 + smooth)

    config = from_hf(head_dim=128, rope_theta=5e5, rope_scaling=LLAMA3).config
    np.testing.assert_allclose(config.rope_frequencies, [f / divisor(2 * math.pi / f) for f in plain(5e5)], rtol=1e-6)
    nested = from_hf(head_dim=128, rope_theta=None, rope_parameters=LLAMA3 | {"rope_theta": 5e5})
    assert nested.config == config


def test_yarn_scaling():
    config = from_hf(head_dim=128, rope_theta=1e6, rope_scaling=YARN, max_position_embeddings=40960).config
    # Pair 23.6 turns 32 times in the original context, and pair 39.7 once.
    shares = np.interp(np.arange(64), [23, 40], [1, 0.25])
    np.testing.assert_allclose(config.rope_frequencies, plain(1e6) * shares, rtol=1e-12)
    assert (config.rope_magnitude, config.context) == (1 + 0.1 * math.log(4), 131072)
    assert from_hf(rope_scaling=YARN | {"attention_factor": 1.5}).config.rope_magnitude == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("settings", "magnitude", "ignored"),  # the magnitudes are those of transformers 5.27
    [
        ({"attn_factor": 0.8782488562869419}, 1.138629, "attn_factor"),
        ({"mscale": 0.707}, 1.138629, "mscale"),
        ({"mscale": 1.0, "mscale_all_dim": 1.0}, 1.0, None),
        ({"mscale": 1.0, "mscale_all_dim": 0.707}, 1.036993, None),
        ({"mscale": 1.0, "mscale_all_dim": 0.5, "attention_factor": 1.25}, 1.25, "mscale"),
        ({"extrapolation_factor": 1, "attn_factor": None}, 1.138629, None),
    ],
)
def test_yarns_magnitude_in_a_folder(recwarn, settings, magnitude, ignored):
    spec = from_hf(rope_scaling=YARN | settings)
    assert spec.config.rope_magnitude == pytest.approx(magnitude, rel=1e-6)
    assert from_gguf(spec) == spec
    assert f"rope_scaling.{ignored} to" in str(recwarn[0].message) if ignored else not recwarn.list


@pytest.mark.parametrize("key", ["yarn_attn_factor", "yarn_log_multiplier"])
def test_yarns_magnitude_in_a_gguf_is_llama_cpps(key):
    with pytest.warns(JaxinferWarning, match=f"{key} to 0.878, which is ignored, as in llama.cpp.* is 1.139"):
        spec = from_gguf(from_hf(rope_scaling=YARN), **{f"llama.rope.scaling.{key}": 0.878})
    assert spec.config.rope_magnitude == pytest.approx(1.138629, rel=1e-6)


def test_yarn_takes_what_its_section_leaves_out_from_the_contexts():
    whole = from_hf(rope_scaling=YARN, max_position_embeddings=131072)
    bare = {"type": "yarn", "factor": None}
    assert from_hf(rope_scaling=bare, max_position_embeddings=131072, original_max_position_embeddings=32768) == whole
    with pytest.raises(ModelError, match=r"lacks the setting rope_scaling\.factor"):
        from_hf(rope_scaling=bare)


@pytest.mark.parametrize("key", ["llama.rope.scale_linear", "llama.rope.scaling.factor"])
def test_a_gguf_factor_without_a_type_is_linear(key):
    config = from_gguf(from_hf(), **{key: 2.0}).config
    np.testing.assert_allclose(config.rope_frequencies, plain(1e4, 16) / 2, rtol=1e-12)
    assert config == from_hf(rope_scaling={"type": "linear", "factor": 2}).config
    assert from_gguf(from_hf(), **{key: 2.0, "llama.rope.scaling.type": "none"}).config == from_hf().config


@pytest.mark.parametrize(
    ("family", "settings", "window"),
    [
        ("mistral", {"sliding_window": 64}, 64),
        ("mistral", {"sliding_window": None}, None),
        ("mistral", {"sliding_window": 512}, None),
        ("mistral", {"max_position_embeddings": 32768}, 4096),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": False, "max_window_layers": 0}, None),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 2}, None),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 0}, 64),
        ("qwen3", {"layer_types": ["full_attention"] * 2}, None),
    ],
)
def test_sliding_windows(family, settings, window):
    assert from_hf(family, **settings).config.sliding_window == window


@pytest.mark.parametrize("scaling", [None, LLAMA3, YARN | {"beta_fast": 16, "attention_factor": 1.1}])
@pytest.mark.parametrize(
    "family", [name for family in FAMILIES if not family.layers_differ for name in family.model_types]
)
def test_gguf_keys_carry_the_whole_spec(family, scaling):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2} if "moe" in family else {}
    experts |= {"norm_topk_prob": True} if family == "qwen3_moe" else {}
    spec = from_hf(family, rope_scaling=scaling, sliding_window=64, **experts)
    assert from_gguf(spec) == spec


def test_bookkeeping_is_accepted():
    extras = {"_name_or_path": "x", "transformers.js_config": {"a": 1}, "top_k": 50, "use_mrope": False, "novel": None}
    assert from_hf(architectures=["LlamaForCausalLM"], hidden_act="SiLU", hidden_size=64.0, **extras) == from_hf()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"model_type": "gemma"}),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"rope_interleaved": True}),
        ("llama", {"num_local_experts": 8}),
        ("llama", {"logit_wobble": 2}),
        ("llama", {"num_loops": 2}),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}),
        ("llama", {"rope_scaling": {"factor": 2}}),
        ("llama", {"rope_scaling": YARN | {"extrapolation_factor": 0.7}}),
        ("qwen2", {"max_window_layers": 1, "use_sliding_window": True, "sliding_window": 8}),
        ("nanbeige", {"loop_share_kv": True}),
        ("nanbeige", {"qk_layernorm": True}),
        ("nanbeige", {"insert_ngram_layer_idx": [0]}),
        ("nanbeige", {"ngram_insert_all_layers": True}),
        ("ouro", {"early_exit_threshold": 0.5}),
    ],
)
def test_other_maths_is_refused_by_name(family, settings):
    with pytest.raises(UnsupportedError, match=settings.get("model_type") or next(iter(settings))):
        from_hf(family, **settings)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.expert_count", 8),
        ("llama.attention.causal", False),
        ("llama.attention.head_count_kv", [2, 1]),
        ("llama.attention.value_length", 8),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.final_logit_softcapping", 30.0),
        ("prism.hadamard.version", 1),
        ("general.type", "adapter"),
    ],
)
def test_other_maths_in_a_gguf_is_refused_by_name(key, value):
    with pytest.raises(UnsupportedError, match=key):
        from_gguf(from_hf(), **{key: value})


def test_per_layer_values_that_agree_are_one_value():
    assert from_gguf(from_hf(), **{"llama.attention.head_count": [4, 4]}) == from_hf()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head_dim": 514}, "head_dim to 514, but it must be a whole number from 1 to 512"),
        ({"head_dim": 15}, "RoPE needs an even one"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": None}, "lacks the setting hidden_size"),
        ({"vocab_size": 1 << 21, "hidden_size": 4096, "head_dim": 8}, "a matrix of more than"),
    ],
)
def test_limits(settings, message):
    with pytest.raises((ModelError, UnsupportedError), match=message):
        from_hf(**settings)


@pytest.mark.parametrize("family", ["mistral", "qwen2", "nanbeige", "ouro"])
def test_any_value_for_any_setting_gives_a_sane_config_or_our_error(family):
    spec = from_hf(family, rope_scaling=YARN)
    names = [*hf_config(family), "layer_types", "architectures", "rope_scaling", "sliding_window", "loop_loss_weights"]
    attempts = [lambda value, key=key: from_hf(family, **{key: value}) for key in names]
    attempts += [lambda value, key=key: from_gguf(spec, **{key: value}) for key in spec_to_gguf(spec)]
    for scaling in (YARN | {"beta_fast": 32, "attention_factor": 1}, YARN | {"mscale": 1, "mscale_all_dim": 1}, LLAMA3):
        attempts += [lambda value, k=key, s=scaling: from_hf(family, rope_scaling=s | {k: value}) for key in scaling]
    for attempt in attempts:
        for value in ODD_VALUES:
            with suppress(JaxinferError):
                config = attempt(value).config
                assert len(config.rope_frequencies) * 2 == config.head_dim and config.context > 0
                assert all(0 < x < math.inf for x in (*config.rope_frequencies, config.rope_magnitude, config.norm_eps))
