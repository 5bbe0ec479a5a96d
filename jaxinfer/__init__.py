"""Quantized LLM inference as a JAX package.

Names are imported on first use, so `import jaxinfer` and `Tokenizer` load no JAX and touch no device.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxinfer.errors import CapacityError, InputError, JaxinferError, JaxinferWarning, ModelError, UnsupportedError
from jaxinfer.process import hearing_ctrl_c  # which also has to listen before the first fork

if TYPE_CHECKING:
    from jaxinfer import ops
    from jaxinfer.batch.merge import merge_shards
    from jaxinfer.batch.run import run_batch
    from jaxinfer.batch.state import BatchSummary
    from jaxinfer.llm import LLM
    from jaxinfer.loaders.assemble import load_model
    from jaxinfer.results import Choice, Chunk, Result, Score
    from jaxinfer.runtime.decode import decode
    from jaxinfer.sampling.sampler import sample
    from jaxinfer.sampling_params import SamplingParams
    from jaxinfer.text.tokenizer import Tokenizer

_HOMES = {
    "BatchSummary": "batch.state",
    "Choice": "results",
    "Chunk": "results",
    "LLM": "llm",
    "Result": "results",
    "SamplingParams": "sampling_params",
    "Score": "results",
    "Tokenizer": "text.tokenizer",
    "decode": "runtime.decode",
    "load_model": "loaders.assemble",
    "merge_shards": "batch.merge",
    "run_batch": "batch.run",
    "sample": "sampling.sampler",
}

__all__ = [
    "LLM",
    "BatchSummary",
    "CapacityError",
    "Choice",
    "Chunk",
    "InputError",
    "JaxinferError",
    "JaxinferWarning",
    "ModelError",
    "Result",
    "SamplingParams",
    "Score",
    "Tokenizer",
    "UnsupportedError",
    "decode",
    "load_model",
    "merge_shards",
    "ops",
    "run_batch",
    "sample",
]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("jaxinfer.ops")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxinfer' has no attribute {name!r}")
    with hearing_ctrl_c():
        return getattr(importlib.import_module(f"jaxinfer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
