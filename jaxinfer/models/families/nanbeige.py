"""Nanbeige4.2: Llama's layers run several times, with the final norm after every pass."""

from dataclasses import replace

from jaxinfer.config import ModelConfig
from jaxinfer.models.settings import Settings
from jaxinfer.models.spec import LLAMA_BIASES, MAX_LOOPS, Family, loops_from_gguf, loops_to_gguf

_NOT_IMPLEMENTED = (
    "enable_double_loop_split",
    "loop_share_kv",
    "enable_hyper_connection",
    "enable_mhc",
    "mhc_diff_for_loop",
    "mhc_double_stream_position_for_loop",
    "enable_depth_attention",
    "emb_neighbor_num",
    "emb_split_num",
    "ngram_vocab_size_ratio",
    "insert_ngram_layer_idx",
    "ngram_insert_all_layers",
    "qk_layernorm",
)
# Details of those features, which a saved config spells out even when they are off.
_INERT = r"(ngram|mhc|depth_attention)_.* | emb_tp_num | skip_ngram_for_input | loop_middle_layers | .*_streams"


def _from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    settings.refuse_set(_NOT_IMPLEMENTED)
    settings.ignore(_INERT)
    config = loops_from_gguf(config, settings)  # the two formats use the same names
    if loss_weights := settings.get("loop_loss_weights"):
        if not isinstance(loss_weights, list) or len(loss_weights) >= MAX_LOOPS:
            raise settings.invalid("loop_loss_weights", f"a list of fewer than {MAX_LOOPS} numbers")
        return replace(config, num_loops=len(loss_weights) + 1)  # one weight for every pass but the last
    return config


NANBEIGE = Family(
    architecture="nanbeige",
    model_types=("nanbeige",),
    interleaved_in_gguf=True,
    biases_by_flag=LLAMA_BIASES,
    from_hf=_from_hf,
    from_gguf=loops_from_gguf,
    to_gguf=loops_to_gguf,
)
