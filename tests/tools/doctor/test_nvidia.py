"""The advice for a card that JAX does not see. A script stands in for nvidia-smi, and a folder for the PCI bus."""

import sys

import jax
import pytest

from jaxinfer.tools.doctor import machine, nvidia

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
JAX = {"jax": "0.12.1", "jaxlib": "0.12.1"}
RTX = "NVIDIA GeForce RTX 4060, 580.65.06, 8.9"


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    for name in "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)

    def install(script):
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin" / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / "nvidia-smi").chmod(0o755)

    return install


def put_on_the_bus(vendor, kind):
    device = nvidia.PCI_DEVICES / f"{vendor}-{kind}"
    device.mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")


def advice(**plugins):
    return "\n".join(nvidia.advice(nvidia.survey(), JAX | {f"jax-{name}-plugin": v for name, v in plugins.items()}))


@pytest.mark.parametrize(
    ("cards", "plugins", "said", "unsaid"),
    [
        (RTX, {}, 'pip install "jax[cuda13]==0.12.1"', "cuda12"),
        ("Tesla T4, 579.99, 7.5", {}, "cuda12 extra", "cuda13"),
        (f"{RTX}\nTesla V100, 580.65.06, 7.0", {}, "cuda12 extra", "cuda13"),
        ("Some card, 590.1, [N/A]", {}, "cuda13 extra", "cuda12"),
        ("Tesla T4, 470.57.02, 7.5", {}, "update it to 525", "pip install"),
        ("Tesla K80, 470.57.02, 3.7", {}, "capability 5.2", "pip install"),
        ("Tesla T4, 550.54, 7.5", {"cuda13": "0.12.1"}, "uninstall jax-cuda13-plugin", "jax[cuda13]"),
        (RTX, {"cuda12": "0.12.1", "cuda13": "0.12.1"}, "uninstall jax-cuda12-plugin", "pip install"),
        (RTX, {"cuda12": "0.11.2"}, 'is 0.11.2 and jaxlib is 0.12.1: pip install "jax[cuda12]', "cuda13"),
        (RTX, {"cuda12": "0.12.1"}, "LD_LIBRARY_PATH", "cuda13"),
    ],
)
def test_the_fix_follows_the_driver_the_cards_and_what_is_installed(nvidia_smi, cards, plugins, said, unsaid):
    nvidia_smi(f"echo '{cards}'")
    text = advice(**plugins)
    assert said in text and unsaid not in text


def test_an_old_nvidia_smi_is_asked_less(nvidia_smi):
    nvidia_smi('case "$1" in *compute_cap*) echo "Field is not valid"; exit 2;; esac; echo "Tesla T4, 470.57.02"')
    assert nvidia.survey().gpus == [("Tesla T4", "470.57.02", None)]


@pytest.mark.parametrize(("name", "value"), [("JAX_PLATFORMS", "cpu"), ("CUDA_VISIBLE_DEVICES", "")])
def test_a_variable_that_hides_the_card_is_named(nvidia_smi, monkeypatch, name, value):
    nvidia_smi(f"echo '{RTX}'")
    monkeypatch.setenv(name, value)
    text = advice(cuda13="0.12.1")
    assert name in text and "pip" not in text


def test_a_card_without_a_working_driver(nvidia_smi):
    put_on_the_bus("0x8086", "0x030000")
    put_on_the_bus("0x10de", "0x040300")  # NVIDIA's audio
    assert advice() == ""
    put_on_the_bus("0x10de", "0x030200")
    assert "there is no nvidia-smi" in advice()
    nvidia_smi("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "version mismatch" in advice()


def test_the_command_gives_the_fix_even_when_jax_does_not_start(nvidia_smi, doctor, monkeypatch):
    def refuse():
        raise RuntimeError("Unable to initialize backend 'cuda'")

    nvidia_smi("echo 'NVIDIA GeForce RTX 2070, 535.183.01, 7.5'")
    monkeypatch.setattr(machine, "versions", lambda: dict(JAX))
    monkeypatch.setattr(jax, "local_devices", refuse)
    status, out, _ = doctor()
    assert status == 1
    assert all(words in out for words in ("nvidia-driver 535.183.01", "Unable to initialize", "RTX 2070", "[cuda12]"))
