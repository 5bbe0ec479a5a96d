"""Where the plan puts the experts of a model with Qwen3.6-35B-A3B's sizes."""

import json
from dataclasses import replace

import pytest

from jaxinfer import CapacityError, InputError, UnsupportedError
from jaxinfer.cli import main
from jaxinfer.loaders.open import describe
from jaxinfer.planner.budget import GIB
from jaxinfer.planner.footprint import Footprint
from jaxinfer.planner.planning import Machine, Options, make_plan
from tests.models.test_families import DATA
from tests.planner.test_planning import GPU, on_card, on_cpu

CONFIG = {"model_type": "qwen3_5_moe_text", "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40}
CONFIG |= {"num_attention_heads": 16, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
CONFIG |= {"shared_expert_intermediate_size": 512, "max_position_embeddings": 262144}
MATRIX = 256 * 512 * 2048  # one role's weights in a layer
Q4_K, Q6_K = 144 / 256, 210 / 256  # bytes a weight
LARGEST_LAYER = MATRIX * (2 * Q4_K + Q6_K)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("a3b")
    (path / "config.json").write_text(json.dumps(CONFIG))
    return path


@pytest.fixture(scope="module")
def model(folder):
    return describe(folder, quantize="q4_k_m")


@pytest.mark.parametrize("options", [{}, {"context": 131072}])
def test_8_gib_hold_the_cache_and_as_many_experts_as_fit(model, options):
    plan = on_card(model, 8 * GIB, 24 * GIB, **options)
    assert plan.device_context >= 131072 and plan.device_layers == 40 and plan.max_batch == 16
    assert 30 < plan.host_expert_layers < 40 and not plan.host["cache"]
    one_sequence = plan.device_context * plan.kv_bytes_per_token
    spare = plan.sizes.device_pages * 64 * plan.kv_bytes_per_token - one_sequence
    assert plan.device_bytes <= 8 * GIB and spare < LARGEST_LAYER
    weights = plan.device["weights"] + plan.host["weights"]
    assert 1 <= weights / sum(info.nbytes for info in model.tensors.values()) < 1.01  # so nothing is held twice


def test_more_memory_or_less_context_brings_more_experts_to_the_card(model):
    cases = [(8, 131072), (8, 4096), (12, 4096), (16, 4096), (32, 4096)]
    layers = [on_card(model, gib * GIB, 24 * GIB, context=context).host_expert_layers for gib, context in cases]
    assert layers == sorted(set(layers), reverse=True) and layers[-1] == 0


def test_where_ram_is_short_the_cache_makes_room_for_experts(model):
    plan = on_card(model, 8 * GIB, 16 * GIB)
    assert plan.host_bytes <= 16 * GIB and plan.device_context >= 32768


def test_a_token_reads_only_its_own_experts(model):
    plan = on_card(model, 8 * GIB, 24 * GIB, expert_placement="host")
    _, on_host = Footprint(model.config, model.tensors, GPU, False).read_per_token(plan.sizes)
    assert plan.host_expert_layers == 40
    assert on_host == pytest.approx(20 * MATRIX * (5 * Q4_K + Q6_K) * 8 / 256, rel=0.02)  # half the downs are Q6_K


def test_a_refusal_lists_the_quantizations_that_fit(model):
    with pytest.raises(CapacityError, match=r"(?s)12.5 GiB on the host.*IQ4_XS file.*Q3_K_M file") as refusal:
        on_card(model, 8 * GIB, 12 * GIB + GIB // 2)
    assert "Q5_K_M" not in str(refusal.value)
    with pytest.raises(CapacityError, match="expert_placement='auto'"):
        on_card(model, 8 * GIB, 24 * GIB, expert_placement="device")


def test_a_cpu_keeps_to_its_budget(model):
    assert on_cpu(model, 32 * GIB).host_expert_layers == 0
    with pytest.raises(CapacityError):
        on_cpu(model, 32 * GIB, memory=8 * GIB)


def test_placements_that_cannot_be_are_refused(model):
    with pytest.raises(InputError, match="expert_placement='ram' is not known"):
        on_card(model, 8 * GIB, expert_placement="ram")
    qwen3 = describe(DATA / "qwen3moe")
    with pytest.raises(UnsupportedError, match="expert_placement='host'"):
        make_plan(qwen3.config, qwen3.tensors, GPU, Options(expert_placement="host"), Machine(False, GIB, 0, 2))


def test_the_command_shows_the_split_and_the_active_bytes(folder, capsys):
    flags = ["--quantize", "q4_k_m", "--memory", "8GiB", "--host-memory", "24GiB", "--context", "131072"]
    assert not main(["plan", str(folder), *flags])
    printed = capsys.readouterr().out
    assert "of 40 layers" in printed and "A token uses 8 of each layer's 256 experts" in printed


def test_gpt_oss_is_advised_to_quantize_what_is_not_mxfp4(tmp_path):
    config = {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880}
    config |= {"num_hidden_layers": 24, "num_attention_heads": 64, "num_local_experts": 32, "num_experts_per_tok": 4}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    with pytest.raises(CapacityError, match=r"\n  quantize='q8_0' "):
        on_cpu(describe(tmp_path), 13 * GIB)
    assert on_cpu(describe(tmp_path, quantize="q8_0"), 13 * GIB)


def test_where_ram_is_shorter_still_the_context_gives_way_as_in_a_dense_model(tmp_path):
    config = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48}
    config |= {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960, "norm_topk_prob": True}
    config |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, ram = describe(tmp_path, quantize="q4_k_m"), 10 * GIB + GIB // 4
    assert on_card(model, 8 * GIB, ram, context=4096)
    plan = on_card(model, 8 * GIB, ram)
    assert 4096 <= plan.max_context < 32768 and plan.device_bytes <= 8 * GIB and plan.host_bytes <= ram


def test_a_step_too_short_to_stream_experts_keeps_no_room_for_them(model):
    footprint, sizes = Footprint(model.config, model.tensors, GPU, False), on_card(model, 8 * GIB, 24 * GIB).sizes
    short, longer = (footprint.device(replace(sizes, chunk=chunk))["scratch"] for chunk in (512, 513))
    assert longer - short > LARGEST_LAYER / 4  # 513 tokens give the average expert more than 16
