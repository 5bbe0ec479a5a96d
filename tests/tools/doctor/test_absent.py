"""`--target`. Compiling for a card needs the CUDA plugin on PYTHONPATH, as in docs/internals/gpu-kernels.md."""

import jax
import pytest

from jaxinfer.tools.doctor import absent
from jaxinfer.tools.targets import compiler, tpu
from tests.ops.backends import slow
from tests.tiny_models import GOLDEN
from tests.tools.test_targets import needs_compiler


def test_a_kernel_lowers_for_a_tpu_and_one_that_cannot_fit_fails(doctor, monkeypatch):
    before = jax.config.values["jax_platforms"]
    status, out, _ = doctor("--target", "TPU", "--only", "matmul:Q8_0")
    assert status == 0 and "lowered for a TPU v5e and not run" in out and "decode: Pallas matmul_q8_0" in out
    monkeypatch.setattr(tpu, "VMEM_BUDGET", 1000)
    status, out, _ = doctor("--target", "tpu", "--only", "matmul:Q8_0")
    assert status == 1 and "2 of 2 rows failed" in out and "vector memory" in out
    assert jax.config.values["jax_platforms"] == before


def test_a_type_that_the_back_end_widens_has_no_row(doctor):
    status, _, err = doctor("--target", "tpu", "--only", "matmul:IQ4_XS")
    assert status == 1 and "no kernel for the types that --only names" in err
    status, report, _ = doctor("--backend", "interpret-tpu", "--only", "matmul:IQ4_XS", "--json")
    assert status == 1 and "Nothing was checked" in report["advice"][-1]


@slow
def test_a_model_lowers_for_a_tpu(doctor):
    status, report, _ = doctor("--target", "tpu-v4", "--model", GOLDEN / "qwen3-q8_0.gguf", "--json")
    assert (status, [row["name"] for row in report["rows"]]) == (0, ["model, decode", "model, prefill"])
    assert all({"Pallas matmul_q8_0", "Pallas attend_q4"} <= set(row["kernels"]) for row in report["rows"])


def test_cards_are_found_by_architecture_or_name():
    assert [absent._find_card(name).sm for name in ("sm_86", "sm89", "sm_120a", "rtx 4060")] == [86, 89, 120, 89]


@pytest.mark.parametrize(
    ("card", "backend", "lowering"), [("sm_86", None, "triton"), ("sm_86", "mosaic", "mosaic"), ("t4", None, "mosaic")]
)
def test_a_card_gets_the_lowering_that_it_would_run(monkeypatch, card, backend, lowering):
    monkeypatch.setattr(compiler, "described_device", lambda card: None)
    assert absent._card_target(card, backend).backend.tuning.lowering == lowering


def test_without_the_compiler_its_install_is_named(doctor, monkeypatch):
    monkeypatch.setattr(compiler, "find_tool", lambda name: None)
    monkeypatch.setattr(compiler, "described_device", compiler.described_device.__wrapped__)
    status, _, err = doctor("--target", "sm_86")
    assert status == 1 and "pip install" in err


@needs_compiler
def test_a_kernel_compiles_for_a_card(doctor):
    status, report, _ = doctor("--target", "sm_86", "--only", "matmul:Q4_K", "--json")
    assert (status, report["proof"], len(report["rows"])) == (0, "compiled", 2)
    assert all(any("matmul" in kernel for kernel in row["kernels"]) for row in report["rows"])
