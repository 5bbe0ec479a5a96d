"""`jaxinfer doctor` on this machine, with sound kernels and with planted faults."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxinfer import errors
from jaxinfer.backends import first_use
from jaxinfer.backends.dispatch import Backend
from jaxinfer.cpu import library
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.runtime.devices import other_card_reason
from jaxinfer.tools.doctor import cases, checkup
from tests.ops.backends import needs_kernels, slow


def rows_of(report):
    return {row["name"]: row for row in report["checks"][-1]["rows"]}


@needs_kernels
def test_a_sound_machine_passes_and_says_what_runs(doctor):
    status, report, _ = doctor("--only", "MATMUL:q4_k,attention:f16", "--only", "rms_norm,rope,model", "--json")
    assert (status, report["ok"], report["advice"], report["versions"]["jax"]) == (0, True, [], jax.__version__)
    assert report["devices"][-1]["name"] == report["checks"][-1]["device"] == "cpu:0"
    rows = rows_of(report)
    assert list(rows) == ["matmul:Q4_K", "attention:f16", "rms_norm", "rope", "model"]
    assert all(row["ok"] and row["error"] <= row["limit"] and row["bytes_per_s"] > 0 for row in rows.values())
    assert rows["matmul:Q4_K"]["kernels"] == {"decode": ["C++ linear"], "prefill": ["C++ linear"]}
    assert rows["matmul:Q4_K"]["error"] > 1e-3  # its 8-bit activations, so the reference did not stand in
    assert rows["model"]["comparison"]["first_divergence"] is None


@slow
def test_every_row_passes(doctor):
    status, report, _ = doctor("--json")
    assert (status, len(rows_of(report))) == (0, len(cases.OPS) + 1)


@needs_kernels
def test_a_wrong_or_crashing_kernel_fails_its_own_row(doctor, plant):
    def crash(*_):
        raise RuntimeError("out of\n registers")

    flags = plant(linear=lambda op, *args: (1.05 * op(*args)[0],), rope=crash)
    status, out, _ = doctor("--only", "matmul:Q4_K,rms_norm,rope", *flags)
    assert status == 1
    assert "FAILED: matmul:Q4_K: it disagrees" in out and "FAILED: rope: RuntimeError: out of registers" in out
    assert "rms_norm: C++ rms_norm" in out and "2 of 3 rows failed" in out and "12.5 GB/s" in out


@needs_kernels
def test_nan_and_a_badly_written_cache_fail(doctor, plant):
    def forgetful(op, *args):
        out, log_total, pool = op(*args)
        return out, log_total, pool.replace(values=pool.values.at[:, :, :, 5].set(0))

    flags = plant(attention=forgetful, rms_norm=lambda op, *args: op(*args).at[-1, -1].set(jnp.nan))
    status, report, _ = doctor("--only", "attention:f16,rms_norm", "--json", *flags)
    assert (status, [(row["ok"], row["error"]) for row in rows_of(report).values()]) == (1, [(False, None)] * 2)


@needs_kernels
@pytest.mark.parametrize("token", [0, 70, 300])
def test_a_fault_anywhere_in_a_prefill_of_two_prompts_fails(doctor, plant, token):
    def attention(op, q, *rest):
        out, *others = op(q, *rest)
        return out.at[token].multiply(1.5) if len(q) > token + 3 else out, *others

    status, out, _ = doctor("--only", "attention:q4", *plant(attention=attention))
    assert status == 1 and "attention:q4: it disagrees" in out


@needs_kernels
def test_results_that_depend_on_the_batch_fail(doctor, plant):
    flags = plant(rope=lambda op, x, *rest: op(x, *rest) * (1 + 2**-20 * (len(x) > 3)))
    status, out, _ = doctor("--only", "rope", *flags)
    assert status == 1 and "rope: its results depend on the batch" in out


def test_the_back_end_that_the_environment_names_is_the_one_checked(doctor, monkeypatch):
    monkeypatch.setenv("JAXINFER_BACKEND", "xla")
    assert "JAXINFER_BACKEND names it" in doctor("--only", "rope")[1]


def test_a_card_of_another_kind_than_the_first_is_refused(monkeypatch):
    first, second = (SimpleNamespace(platform="gpu", device_kind=kind) for kind in ("RTX 3060", "RTX 2070"))
    monkeypatch.setattr(jax, "local_devices", lambda backend: [first, second])
    assert other_card_reason(first) is None and "CUDA_VISIBLE_DEVICES" in other_card_reason(second)


@needs_kernels
def test_the_tiny_model_places_a_fault_that_only_decode_has(doctor, plant):
    def attention(op, q, new, pool, batch, slot, *rest):
        out, *others = op(q, new, pool, batch, slot, *rest)
        return jnp.where((sum(jax.tree.leaves(slot)) == 4) & (len(q) == 1), 0.5 * out, out), *others

    status, out, _ = doctor("--only", "model", *plant(attention=attention))
    assert status == 1 and "First divergence: layer 1 of pass 1," in out


def test_without_kernels_the_reference_runs_and_the_reason_shows(doctor, monkeypatch):
    monkeypatch.setattr(library, "missing_reason", lambda: "the C++ kernels were not built")
    monkeypatch.delenv("JAXINFER_BACKEND", raising=False)
    status, out, _ = doctor("--only", "rope")
    assert status == 0 and "Back end xla on cpu:0: no faster kernels" in out and "were not built" in out
    assert "rope: XLA" in out and "the reference with itself" in out


def test_a_kernel_that_its_first_use_turned_down_fails_and_says_why(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(errors, "_warned", set())
    monkeypatch.setattr(first_use, "check_matmul", lambda *_: first_use.Outcome(7.0, True))
    card = Backend("interpret", tuning=Tuning(interpret=True, device="doctor's card"))
    (op,), _ = cases.select(["rms_norm"])
    row = checkup._op_row(op, card, jax.devices()[0])
    assert (row["ok"], row["kernels"]["decode"], row["bytes_per_s"]) == (False, [], None)
    assert "first use" in row["fault"] and "7 times the allowed error" in row["why"]


def test_a_back_end_that_cannot_run_fails_with_the_reason(doctor):
    absent = "gpu" if jax.default_backend() == "tpu" else "tpu"
    status, out, _ = doctor("--backend", absent)
    assert status == 1 and f"backend='{absent}' cannot run" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--only matmul:Q7_K", "names no row"),
        ("--backend metal", "choose one of"),
        ("--model m", "--model needs --target or --save or --compare"),
        ("--save f", "--save needs --model"),
        ("--save f --compare f --model m", "separate runs"),
        ("--compare f --only rope", "--only does not go with --compare"),
        ("--target sm_86 --quantize q4_0", "--quantize needs --model"),
        ("--target sm_12", "sm_86"),
        ("--target tpu --backend cpu", "does not run on"),
    ],
)
def test_mistakes_get_one_line(doctor, flags, message):
    status, out, err = doctor(*flags.split())
    assert (status, out, len(err.splitlines())) == (1, "", 1) and message in err


@slow
@pytest.mark.parametrize(("choice", "status", "text"), [("XLA", 0, "backend: xla"), ("metal", 4, "choose one of")])
def test_pytest_runs_on_the_chosen_back_end(choice, status, text, tmp_path):
    probe = tmp_path / "test_probe.py"
    probe.write_text(
        "from jaxinfer.backends import dispatch\ndef test_auto():\n    assert dispatch.choose_backend().name == 'xla'\n"
    )
    tests = "tests/ops/test_matmul.py::test_norm_and_rope", probe
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-c", "pyproject.toml", "--backend", choice]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(
        [*command, *tests], cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True
    )
    assert done.returncode == status and text in done.stdout + done.stderr
    assert status or "2 passed" in done.stdout
