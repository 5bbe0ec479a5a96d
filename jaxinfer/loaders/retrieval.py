"""Reading what a model needs to embed and rerank, and keeping that in a converted file."""

from typing import Any

import numpy as np

from jaxinfer.backends.widening import is_decodable, to_float32
from jaxinfer.config import ModelConfig
from jaxinfer.errors import UnsupportedError, warn_once
from jaxinfer.loaders.gguf import gguf_tensors
from jaxinfer.loaders.safetensors import shard_tensors, shards_on_disk
from jaxinfer.loaders.stored import Located
from jaxinfer.sources.pooling import GGUF_TYPES, RERANK_HEAD, read_pooling
from jaxinfer.sources.resolve import Source
from jaxinfer.text.retrieval import QWEN3_RERANK_TEMPLATE, Retrieval
from jaxinfer.text.tokenizer import Tokenizer

# The output matrix, or the embeddings where the two are tied.
_OUTPUT_NAMES = (".output.weight", ".token_embd.weight", ".lm_head.weight", ".embed_tokens.weight")


def read_retrieval(source: Source, config: ModelConfig, tokenizer: Tokenizer) -> Retrieval:
    """A reranker's two rows are read only if its weights are on disk. Prompts can be checked without them."""
    retrieval = Retrieval(tokenizer, config, read_pooling(source))
    if source.folder is None:
        tensors = gguf_tensors(source) if source.files else {}
    else:
        tensors = shard_tensors(source.name, shards_on_disk(source)) if retrieval.answer_ids else {}
    if head := tensors.get(RERANK_HEAD):
        if head.tensor.shape != (2, config.width) or not is_decodable(head.tensor.type):
            raise UnsupportedError(
                f"{source.name}: {RERANK_HEAD} is {head.tensor.type.name} {head.tensor.shape}, and only a reranker's "
                f"two rows of {config.width} are implemented"
            )
        retrieval.head = _rows(head, (0, 1))
    elif tensors and retrieval.answer_ids:
        output = next(tensors[name] for ending in _OUTPUT_NAMES for name in tensors if f".{name}".endswith(ending))
        retrieval.head = _rows(output, retrieval.answer_ids)
    return retrieval


def retrieval_metadata(source: Source, config: ModelConfig) -> dict[str, Any]:
    """The GGUF keys with which a converted model embeds or reranks as its source does."""
    if RERANK_HEAD in gguf_tensors(source):  # such a file may have no output matrix to take its rows from
        raise UnsupportedError(f"converting {source.name} would lose its {RERANK_HEAD}; convert the model's folder")
    pooling = read_pooling(source)
    if pooling.mode is None:
        if pooling.problem:
            warn_once(f"{pooling.problem}, so the converted file states no pooling")
        return {}
    retrieval = Retrieval(Tokenizer.load(source), config, pooling)
    if pooling.mode == "rank":
        if retrieval.answer_ids is None:
            raise UnsupportedError(f"{source.name} is a reranker, but not of Qwen3-Reranker's kind")
        warn_once(f"llama.cpp needs {RERANK_HEAD} to rerank, so only jaxinfer reranks with the converted file")
        return {"tokenizer.chat_template.rerank": pooling.rerank_template or QWEN3_RERANK_TEMPLATE}
    keys: dict[str, Any] = {f"{config.architecture}.pooling_type": GGUF_TYPES[pooling.mode]}
    if retrieval.end_id is not None:
        keys |= {"tokenizer.ggml.eos_token_id": retrieval.end_id, "tokenizer.ggml.add_eos_token": True}
    return keys


def _rows(matrix: Located, numbers: tuple[int, int]) -> np.ndarray:
    pieces = [to_float32(row, matrix.tensor.type) for n in numbers for row in matrix.read_rows(1, slice(n, n + 1))]
    return np.concatenate(pieces)
