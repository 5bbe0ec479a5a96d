import math
import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

from jaxinfer import UnsupportedError, ops
from jaxinfer.cache.pool import abstract_pool
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.cpu import library
from jaxinfer.cpu.threads import container_cores
from jaxinfer.layer_spec import PageGeometry
from tests.ops.backends import needs_kernels


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 1.5),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({}, math.inf),
    ],
)
def test_container_quota(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert container_cores(tmp_path) == cores


def test_without_the_library_auto_warns_and_cpu_refuses(tmp_path):
    program = """
from jaxinfer.backends.dispatch import choose_backend
print(choose_backend().name, choose_backend().name)
choose_backend("cpu")
"""
    environment = os.environ | {"JAXINFER_CPU_LIBRARY": str(tmp_path / "absent.so"), "JAX_PLATFORMS": "cpu"}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert run.stdout == "xla xla\n"
    assert run.stderr.count("Warning: Using the XLA reference") == 1
    assert "backend='cpu' cannot run: the C++ kernels were not built" in run.stderr


@needs_kernels
def test_an_absent_instruction_set_is_refused():
    with pytest.raises(UnsupportedError, match=r"choose one of .*portable"):
        library.select("altivec")


@needs_kernels
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"starts": [0, 9]}, "starts do not fit"),
        ({"past": [-1]}, "longer than its page table"),
        ({"past": [60]}, "longer than its page table"),
        ({"pages": [[0, 2]]}, "page is outside"),
        ({"tails": [1]}, "tail is outside"),
        ({"slot": 1}, "slot is outside"),
    ],
)
def test_indices_outside_the_buffers_are_errors(change, problem):
    shapes = abstract_pool(PageGeometry(1, 16), 1, CACHE_FORMATS["q4"], 2, 1)
    pool, x = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes), np.ones((8, 1, 16), np.float32)
    fields = {"starts": [0, 8], "past": [0], "pages": [[0, 1]], "tails": [0], "slot": 0} | change
    *batch, slot = map(np.int32, fields.values())
    attend = jax.jit(partial(ops.attention, backend="cpu"))  # traced indices get past the checks in Python
    with pytest.raises(Exception, match=problem):
        jax.block_until_ready(attend(x, x, x, pool, ops.RaggedBatch(*batch), slot))
