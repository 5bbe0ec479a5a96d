"""Quantized LLM inference as a JAX package.

Names are imported on first use, so `import jaxinfer` and `Tokenizer` load no JAX and touch no device.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxinfer.errors import CapacityError as CapacityError
from jaxinfer.errors import InputError as InputError
from jaxinfer.errors import JaxinferError as JaxinferError
from jaxinfer.errors import JaxinferWarning as JaxinferWarning
from jaxinfer.errors import ModelError as ModelError
from jaxinfer.errors import UnsupportedError as UnsupportedError
from jaxinfer.process import hearing_ctrl_c, without_collecting  # which also has to listen before the first fork

if TYPE_CHECKING:
    from jaxinfer import ops as ops
    from jaxinfer.batch.merge import merge_shards as merge_shards
    from jaxinfer.batch.run import run_batch as run_batch
    from jaxinfer.batch.state import BatchSummary as BatchSummary
    from jaxinfer.llm import LLM as LLM
    from jaxinfer.loaders.assemble import load_model as load_model
    from jaxinfer.lora.adapter import LoRA as LoRA
    from jaxinfer.results import Choice as Choice
    from jaxinfer.results import Chunk as Chunk
    from jaxinfer.results import Classification as Classification
    from jaxinfer.results import Result as Result
    from jaxinfer.results import Score as Score
    from jaxinfer.runtime.decode import decode as decode
    from jaxinfer.sampling.sampler import sample as sample
    from jaxinfer.sampling_params import SamplingParams as SamplingParams
    from jaxinfer.text.tokenizer import Tokenizer as Tokenizer

_HOMES = {
    "BatchSummary": "batch.state",
    "Choice": "results",
    "Chunk": "results",
    "Classification": "results",
    "LLM": "llm",
    "LoRA": "lora.adapter",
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

_ERRORS = ["CapacityError", "InputError", "JaxinferError", "JaxinferWarning", "ModelError", "UnsupportedError"]
__all__ = [*_HOMES, *_ERRORS, "ops"]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("jaxinfer.ops")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxinfer' has no attribute {name!r}")
    with hearing_ctrl_c(), without_collecting():
        return getattr(importlib.import_module(f"jaxinfer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
