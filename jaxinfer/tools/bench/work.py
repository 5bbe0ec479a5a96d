"""What a row must read and multiply, to set its speed against the machine's limits."""

import math
from collections.abc import Mapping

from jaxinfer.config import ModelConfig, cache_format
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.models.parts.attention import Attention
from jaxinfer.models.parts.experts import mixture_of
from jaxinfer.planner.footprint import is_expert, layer_of
from jaxinfer.tools.bench.rows import Row


def work_per_token(row: Row, config: ModelConfig, tensors: Mapping[str, TensorInfo]) -> tuple[float, float] | None:
    """The least bytes and multiply-adds per token of a prefill, decode or depth row; None for other rows."""
    if row.kind not in ("prefill", "decode", "depth"):
        return None
    prefill = row.kind == "prefill"
    passed = range(config.storing_layers if prefill else config.layers)
    layers = {name: info for name, info in tensors.items() if layer_of(name) in passed and len(info.shape) == 2}
    head = tensors.get("output.weight") or tensors["token_embd.weight"]
    mixture = mixture_of(config)
    used = mixture.used / mixture.experts if mixture else 1
    # Tokens may all choose the same experts, so a step need read no more of them than one token does.
    shares = [(used if is_expert(name) else 1, info) for name, info in layers.items()]
    step_bytes = config.num_loops * sum(share * info.nbytes for share, info in shares) + head.nbytes
    layer_macs = config.num_loops * sum(share * math.prod(info.shape) for share, info in shares)

    seen = row.depth + (row.prompt / 2 if prefill else row.prompt)  # by the average query
    attending = [part for spec in config.layer_specs[: len(passed)] for part in spec if isinstance(part, Attention)]
    attention_macs = 2 * config.num_loops * sum(a.heads * a.head_dim * min(seen, a.window or seen) for a in attending)
    cache_bytes = cache_format(row.kv_cache).bytes_seen(config, seen)
    if prefill:
        return (step_bytes + cache_bytes) / row.prompt, layer_macs + attention_macs + math.prod(head.shape) / row.prompt
    return step_bytes / row.sequences + cache_bytes, layer_macs + attention_macs + math.prod(head.shape)
