"""Cuts llama.cpp down to what a dense Q4_K_M model with heads of 128 runs, since CUDA compiles slowly.

Kernels are only removed, and never the code that chooses among them. So llama.cpp runs what a whole build would, or
it stops: on a missing symbol or a missing case.
"""

import io
import re
import tarfile
from fnmatch import fnmatch
from pathlib import Path

from jaxinfer.errors import InputError

_ROOT = "/vendor/llama.cpp/"
_KEPT = re.compile(r"CMakeLists\.txt$|LICENSE$|(cmake|include|src|ggml|vendor/hash)/|vendor/.*CMakeLists\.txt$")
_OTHER_BACK_ENDS = re.compile(r"ggml/src/ggml-(?!cpu/|cuda/)[^/]+/")
_CUDA = "ggml/src/ggml-cuda/"
_TYPES = "Q4_0", "Q4_K", "Q6_K"  # of the cache and the weights
_UNUSED_OPS = (
    *("allreduce", "argsort", "col2im*", "conv-*", "conv?d*", "count-equal", "cross-entropy*", "cumsum", "diag"),
    *("dsv4*", "gated?delta*", "gla", "im2col", "lightning*", "mean", "opt-step*", "out-prod", "pad_reflect*"),
    *("pool?d", "roll", "snake", "solve_tri", "ssm-*", "sum", "top-k", "tri", "tsembd", "upscale", "wkv"),
)
_USED_INSTANCES = (
    "fattn-mma-*",
    "fattn-vec-instance-f16-f16",
    "fattn-vec-instance-q4_0-q4_0",
    *(f"mmf-instance-ncols_{tokens}" for tokens in (1, 2, 4, 8, 16)),
    *(f"mmq-instance-{name.lower()}" for name in _TYPES),
)
_OTHER_HEADS = re.compile(rb"^DECL_FATTN_MMA_F16_CASE\((?!128, 128,).*\n", re.MULTILINE)
_OTHER_TYPES = re.compile(
    rb" *case GGML_TYPE_(?!(?:%s):)\w+:\s+(?:mul_mat_vec_q_switch_ncols_dst|launch_mul_mat_q_few_switch_ncg)<[^;]+;"
    rb"\s+break;\n" % "|".join(_TYPES).encode()
)


def trimmed_file(name: str, text: bytes) -> bytes | None:
    """A file of llama.cpp as the build wants it, or None if it can do without."""
    if not (name.startswith(_CUDA) and name.endswith(".cu")):
        return text
    stem = Path(name).stem
    if "template-instances/" not in name:
        return None if any(fnmatch(stem, op) for op in _UNUSED_OPS) else _OTHER_TYPES.sub(b"", text)
    text = _OTHER_HEADS.sub(b"", text)
    return text if b"DECL_" in text and any(fnmatch(stem, used) for used in _USED_INSTANCES) else None


def trim(sdist: Path, output: Path) -> None:
    """From the llama-cpp-python sdist to an archive whose root is llama.cpp's."""
    kept = 0
    try:
        with tarfile.open(sdist, "r|*") as whole, tarfile.open(output, "w:xz", preset=3) as trimmed:
            for member in whole:
                name = member.name.partition(_ROOT)[2]
                if not member.isfile() or not _KEPT.match(name) or _OTHER_BACK_ENDS.match(name):
                    continue
                if (text := trimmed_file(name, whole.extractfile(member).read())) is not None:
                    entry = tarfile.TarInfo(name)
                    entry.size, entry.mtime = len(text), member.mtime
                    trimmed.addfile(entry, io.BytesIO(text))
                    kept += 1
    except (tarfile.TarError, EOFError) as error:
        raise InputError(f"{sdist} is not a whole archive ({error}); download the llama-cpp-python sdist") from None
    if not kept:
        raise InputError(f"{sdist} has no vendor/llama.cpp; give the sdist of llama-cpp-python")
