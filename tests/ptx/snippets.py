"""Runs a few lines of PTX as a kernel."""

import os
import subprocess

import jax
import numpy as np

from jaxinfer.tools.targets.compiler import find_tool
from tools.ptx.program import Launch, execute

# %x, %y and %state point to the input, the output and an array that is updated in place. %s is the shared memory.
_KERNEL = """
.version 8.0
.target sm_90
.address_size 64
.extern .shared .align 16 .b8 scratch[];
.visible .entry snippet(.param .u64 x, .param .u64 state, .param .u64 y) {{
  .reg .b64 %x, %y, %state, %a<4>;
  .reg .b32 %t, %block, %s, %r<16>;
  .reg .b16 %h<4>;
  .reg .pred %p<4>;
  ld.param.u64 %x, [x];
  ld.param.u64 %state, [state];
  ld.param.u64 %y, [y];
  mov.u32 %t, %tid.x;
  mov.u32 %block, %ctaid.x;
  mov.u32 %s, scratch;
  {body}
  ret;
}}
"""


def run(body, x, like, *, blocks=1, threads=32, is_valid=True):
    """The output, which is `like` that array. NVIDIA's assembler must accept the lines too."""
    ptx = _KERNEL.format(body=body)
    if is_valid:
        subprocess.run(
            [find_tool("ptxas"), "-arch=sm_90", "-O0", "-o", os.devnull, "--input-as-string", ptx], check=True
        )
    launch, state = Launch(ptx, (blocks, 1, 1), (threads, 1, 1), 512, (0, 1, 2)), np.zeros(8, np.int32)
    y, _ = jax.jit(lambda *inputs: execute(launch, inputs, [like, state], {1: 1}))(x, state)
    return np.asarray(y)


def on_registers(body, *sources, results=1):
    """Sets %r0, %r1, ... of each thread from arrays [threads, 4 bytes]. Returns %r12, %r13, ... as uint32."""
    x = np.stack([np.ascontiguousarray(source).view(np.uint32).ravel() for source in sources])
    threads = x.shape[1]
    lines = ["mad.wide.u32 %x, %t, 4, %x; mad.wide.u32 %y, %t, 4, %y;"]
    lines += [f"ld.global.b32 %r{i}, [%x+{4 * threads * i}];" for i in range(len(x))]
    lines += [body, *(f"st.global.b32 [%y+{4 * threads * i}], %r{12 + i};" for i in range(results))]
    return run("\n".join(lines), x, np.zeros((results, threads), np.uint32), threads=threads)
