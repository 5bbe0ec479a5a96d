import gc
import os
import time
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        type=lambda name: name.strip().lower(),
        help="Run the op suite, and all that takes backend='auto', on one back end: gpu, tpu, xla, cpu:avx2, "
        "or ptx:CARD, which executes the kernels as compiled for that card",
    )


def pytest_configure(config):
    """The choice travels in the environment, so that the processes which tests start follow it."""
    if not (choice := config.getoption("backend")):
        return
    name, _, instruction_set = choice.partition(":")
    if name == "ptx":
        return _execute_ptx(config, instruction_set)
    if name == "auto" or (instruction_set and name != "cpu"):
        raise pytest.UsageError(f"--backend {choice}: name one back end; only cpu and ptx take a suffix")
    os.environ["JAXINFER_BACKEND"] = name
    if name == "cpu":
        _keep_jax_on_the_cpu()  # or a test's own arrays would go to an accelerator
    if instruction_set:
        os.environ["JAXINFER_CPU_ISA"] = instruction_set
    from jaxinfer.backends.dispatch import choose_backend
    from jaxinfer.errors import JaxinferError

    try:
        config.backend_in_use = choose_backend(name)
    except JaxinferError as error:
        raise pytest.UsageError(f"--backend {choice}: {error}") from None


def _keep_jax_on_the_cpu():
    """JAX reads the variable on import, and a folder's own conftest.py may have imported it already."""
    import jax

    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")


def _execute_ptx(config, card):
    """The tests see the name of the interpreted back end that the executor takes over."""
    _keep_jax_on_the_cpu()
    from jaxinfer.errors import JaxinferError
    from tools.ptx import hook

    try:
        config.option.backend = os.environ["JAXINFER_BACKEND"] = hook.install(card)
    except JaxinferError as error:
        raise pytest.UsageError(f"--backend ptx:{card}: {error}") from None
    config.ptx_card, config.backend_in_use = card, f"the PTX for {card}, executed on the CPU"


def pytest_report_header(config):
    return f"backend: {config.backend_in_use}" if config.getoption("backend") else None


@pytest.fixture(scope="session", autouse=True)
def _private_compile_cache(tmp_path_factory):
    """Programs are shared within a run, and the user's own cache is left alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXINFER_CACHE_DIR", str(tmp_path_factory.mktemp("compile-cache")))
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A looped model with a byte-level tokenizer, ChatML and a context of 512."""
    from tests.tiny_models import write_folder

    return write_folder(tmp_path_factory.mktemp("tiny"), "nanbeige")


@pytest.fixture(scope="session")
def tiny_llm(tiny_folder):
    """`tiny_folder` with every default. It is shared, so leave it open and idle."""
    from jaxinfer import LLM

    with LLM(tiny_folder, progress=False) as llm:
        yield llm


@pytest.fixture(autouse=True)
def _room_for_compiled_programs():
    """Each program that JAX caches holds memory mappings, and Linux allows a process 65,530 of those."""
    began, maps = time.monotonic(), Path("/proc/self/maps")
    yield
    has_compiled_much = time.monotonic() - began > 1
    if has_compiled_much and maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        import jax

        jax.clear_caches()
        gc.collect()
