"""A draft's spec from a GGUF's keys or a config.json, checked against its target."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxinfer.config import ModelConfig
from jaxinfer.errors import InputError, ModelError, UnsupportedError
from jaxinfer.layer_spec import Tensor
from jaxinfer.models.drafts.dflash import GGUF_NAMES, DFlash
from jaxinfer.models.drafts.draft import Drafter
from jaxinfer.models.drafts.head import Head
from jaxinfer.models.families.qwen3 import QWEN3
from jaxinfer.models.gguf_config import spec_from_keys
from jaxinfer.models.hf_config import spec_from_settings
from jaxinfer.models.parts.attention import Attention
from jaxinfer.models.settings import GgufSettings, Settings
from jaxinfer.models.spec import LIMITS, ModelSpec, declared_tensors
from jaxinfer.models.taps import Tap

MAX_BLOCK, MAX_TAPS = 32, 32
IMPLEMENTED = "the trained drafts that jaxinfer runs are DSpark, DFlash and Qwen3.5's head"
TABLES = ("token_embd.weight", "output.weight")  # a draft without its own reads the target's
DSPARK_CLASSES = ("Qwen3DSparkModel", "DSparkDraftModel")
DFLASH_CLASSES = ("DFlashDraftModel", *DSPARK_CLASSES)

_BODY = replace(QWEN3, biases_by_flag={}, gguf_names=GGUF_NAMES, hf_names={"output": "model.lm_head.weight"})
# What gives a variant away: a part of a GGUF's key, of a key in config.json, or of a tensor's name.
_VARIANTS = {
    "selector": "a DFlash2 draft",
    "lilicorr": "a LiliCorr draft",
    "joint_proj": "a DSpark draft with a recurrent head",
    "kv_lora_rank": "a draft with latent attention (MLA)",
    "hyper_connection": "a draft with hyper-connections",
    "d2t": "a draft with a reduced vocabulary",
    "sink": "a draft with attention sinks",
    "transformer_layer_config": "a draft in the format of the speculators library",
}
_NO_WINDOW = "a draft with a sliding window is not implemented"
_TRAINING_KEYS = r"(num|max)_anchors | confidence_head_alpha | loss_.* | .*_loss_alpha | target_model_.*"


@dataclass(frozen=True)
class DraftSpec(ModelSpec):
    drafter: Drafter
    outer: Mapping[str, Tensor] = field(hash=False)  # its tensors outside the layers

    def declared(self) -> dict[str, Tensor]:
        return {**{name: each for name, each in super().declared().items() if name.startswith("blk.")}, **self.outer}


def dflash_from_gguf(
    metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], target: ModelConfig, where: str
) -> DraftSpec:
    _refuse_variants([*(key for key in metadata if key.startswith("dflash.")), *shapes], where)
    keys, tokens = GgufSettings(metadata, shapes, where, "dflash."), metadata.get("tokenizer.ggml.tokens")
    if keys.get("attention.sliding_window"):
        raise keys.unsupported("attention.sliding_window", _NO_WINDOW)
    if isinstance(sections := keys.get("rope.dimension_sections"), list) and any(sections[1:]):
        raise keys.unsupported("rope.dimension_sections", "a draft's RoPE must turn by the position alone")
    keys.ignore("has_confidence_head")  # its tensors show it
    markov = shapes.get("markov_w1.weight", (0,))
    drafter = DFlash(
        taps=_taps(keys, "target_layers", 0, target),
        width=keys.integer("block_size", 16, minimum=2, maximum=MAX_BLOCK),
        mask_token=Settings(metadata, where).integer("tokenizer.ggml.mask_token_id", minimum=0),
        causal=keys.flag("attention.causal"),
        markov_rank=markov[-1],
        from_anchor=keys.flag("sample_from_anchor", True) and markov[-1] > 0,
        has_confidence="conf_proj.weight" in shapes and markov[-1] > 0,
    )
    scale = keys.number("embedding_scale", 1.0)
    vocab_size = len(tokens) if isinstance(tokens, list) and tokens else target.vocab_size
    return _dflash_spec(spec_from_keys(_BODY, keys, shapes, None, vocab_size), drafter, scale, shapes, target, where)


def dflash_from_hf(
    values: Mapping[str, Any], names: Collection[str] | None, target: ModelConfig, where: str
) -> DraftSpec:
    """`names` are the folder's tensors, each with `model.` in front. Without them, config.json has to do."""
    nested = values.get("dflash_config") or {}
    if not isinstance(nested, dict):
        raise Settings(values, where).invalid("dflash_config", "an object")
    values = {**{key: value for key, value in values.items() if key != "dflash_config"}, **nested}
    _refuse_variants([*(key for key, value in values.items() if value), *(names or ())], where)
    config = Settings({**QWEN3.hf_defaults, **values}, where)
    is_dspark = config.get("architectures")[0] in DSPARK_CLASSES
    _refuse_other_maths(config, target)
    has_confidence = config.flag("enable_confidence_head")
    if names is not None:
        has_confidence = "model.confidence_head.proj.weight" in names
    drafter = DFlash(
        taps=_taps(config, "target_layer_ids", 1, target),  # these name layers' outputs
        width=config.integer("block_size", 16, minimum=2, maximum=MAX_BLOCK),
        mask_token=config.integer("mask_token_id", minimum=0),
        causal=config.flag("is_causal", config.flag("causal")),
        markov_rank=config.integer("markov_rank", maximum=LIMITS["width"]) if is_dspark else 0,
        from_anchor=is_dspark and config.flag("sample_from_anchor", True),
        has_confidence=is_dspark and has_confidence,
    )
    # In transformers, Gemma's embedding does its own scaling, so a draft that borrows it was trained with that.
    usual_scale = target.embedding_scale if target.architecture.startswith("gemma") else 1.0
    scale = config.number("input_embedding_scale", usual_scale)
    # A DSpark checkpoint may hold copies of both tables. As in llama.cpp, the target's output matrix serves instead.
    in_folder = "model.embed_tokens.weight" in (names or ()), "model.lm_head.weight" in (names or ())
    wanted = config.flag("has_embed_tokens", True), not is_dspark
    own = [table for table, *tests in zip(TABLES, in_folder, wanted, strict=True) if all(tests)]
    config.ignore(_TRAINING_KEYS)
    body = spec_from_settings(replace(_BODY, unused_tensors=lambda _: _spare_tables(own)), config)
    return _dflash_spec(body, drafter, scale, own, target, where)


def head_spec(model: ModelSpec, present: Collection[str]) -> DraftSpec:
    """The head of a Qwen3.5 `model`, whose file holds the `present` tensors."""
    layer = next(spec for spec in model.config.layer_specs if isinstance(spec.mixer, Attention))
    config, head = replace(model.config, layers=1, layer_specs=(layer,)), Head()
    family = replace(
        model.family, unused_tensors=lambda _: "", rewrite=lambda _, role: model.family.rewrite(model.config, role)
    )
    outer = _plain_tensors(config, present) | head.tensors(config.width)
    return DraftSpec(family, config, model.rope, False, head, outer)


def check_sizes(draft: ModelConfig, target: ModelConfig, where: str) -> None:
    for what, own, other in (
        ("a width of {:,}", draft.width, target.width),
        ("a vocabulary of {:,} tokens", draft.vocab_size, target.vocab_size),
    ):
        if own != other:
            raise for_another_model(where, f"it has {what.format(own)}, and this model {what.format(other)}")


def for_another_model(where: str, why: str) -> InputError:
    return InputError(f"{where} is a draft for another model: {why}. Choose one that was trained for it, or 'lookup'")


def _dflash_spec(
    body: ModelSpec, drafter: DFlash, scale: float, present: Collection[str], target: ModelConfig, where: str
) -> DraftSpec:
    config = replace(body.config, embedding_scale=scale)
    check_sizes(config, target, where)
    if config.sliding_window:
        raise UnsupportedError(f"{where} sets sliding_window, but {_NO_WINDOW}")
    if drafter.mask_token >= config.vocab_size:
        raise ModelError(f"{where} has the mask token {drafter.mask_token}, which is outside its vocabulary")
    outer = _plain_tensors(config, present) | drafter.tensors(config.width, config.vocab_size)
    return DraftSpec(body.family, config, body.rope, False, drafter, outer)


def _plain_tensors(config: ModelConfig, present: Collection[str]) -> dict[str, Tensor]:
    """The output norm, and any tables of its own."""
    declared = declared_tensors(config)
    return {name: declared[name] for name in ("output_norm.weight", *(name for name in TABLES if name in present))}


def _spare_tables(own: Collection[str]) -> str:
    patterns = r"model\.embed_tokens\.weight", r"model\.lm_head\.weight"
    return "|".join(pattern for pattern, table in zip(patterns, TABLES, strict=True) if table not in own)


def _taps(settings: Settings, key: str, shift: int, target: ModelConfig) -> tuple[Tap, ...]:
    """With `shift` added, the setting names layers' inputs, and counts on through every pass of a looped model."""
    numbers, depth = settings.get(key), target.layers * target.num_loops
    is_list = isinstance(numbers, list) and all(type(number) is int and number + shift >= 0 for number in numbers)
    if not is_list or not 0 < len(set(numbers)) == len(numbers) <= MAX_TAPS:
        raise settings.invalid(key, f"a list of 1 to {MAX_TAPS} different layers")
    if max(numbers) + shift > depth:
        raise for_another_model(settings.where, f"its {key} has {max(numbers)}, and this model runs {depth} layers")
    if max(numbers) + shift == depth:
        raise settings.unsupported(key, "it does not say whether the last layer is read before or after the norm")
    return tuple(Tap(*divmod(number + shift, target.layers)) for number in numbers)


def _refuse_variants(names: Collection[str], where: str) -> None:
    for sign, variant in _VARIANTS.items():
        if found := next((name for name in names if sign in name), None):
            raise UnsupportedError(f"{where} is {variant}, as its {found:.100} shows, and that is not implemented")


def _refuse_other_maths(config: Settings, target: ModelConfig) -> None:
    config.require("model_type", "qwen3")
    config.require("hidden_act", *QWEN3.activations)
    config.require("attention_mode", "gqa")
    config.require("projector_type", "dspark", "dflash")
    config.require("markov_head_type", "vanilla")
    config.require("rope_is_neox_style", True)
    if config.get("enable_confidence_head"):
        config.require("confidence_head_with_markov", True)
    config.ignore("confidence_head_with_markov")
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and "sliding_attention" in kinds:
        raise config.unsupported("layer_types", _NO_WINDOW)
    if config.get("draft_vocab_size") not in (None, config.get("vocab_size")):
        raise config.unsupported("draft_vocab_size", "a draft with a reduced vocabulary is not implemented")
    depth = target.layers * target.num_loops
    if (layers := config.integer("num_target_layers", depth)) not in (depth, target.layers):
        raise for_another_model(config.where, f"its num_target_layers is {layers}, and this model runs {depth} layers")
