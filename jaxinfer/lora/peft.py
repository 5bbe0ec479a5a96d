"""Reading and writing the folders of Hugging Face's PEFT."""

import json
import math
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import regex

from jaxinfer.errors import InputError, ModelError, UnsupportedError, warn_once
from jaxinfer.lora.factors import MAX_RANK, PLAIN_LAYERS, Base, Pair, not_implemented, read_pair
from jaxinfer.models.settings import Settings
from jaxinfer.sources.adapters import CONFIG, WEIGHTS
from jaxinfer.sources.files import read_json
from jaxinfer.sources.gguf_header import StoredTensor
from jaxinfer.sources.safetensors_header import read_safetensors_header
from jaxinfer.sources.saving import replacing

# In the weights' metadata, since PEFT warns of keys that it does not know in its config.
VERSION_KEY, VERSION, ARCHITECTURE_KEY = "jaxinfer.format_version", "1", "jaxinfer.architecture"
MAX_CONFIG_BYTES = 1 << 20
MAX_PATTERNS, MAX_PATTERN_CHARACTERS = 8192, 512
PATTERN_SECONDS = 0.5

_PREFIX = "base_model.model."
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<path>(?P<layers>(?:(?:language_)?model\.)*layers)\.(?P<layer>0|[1-9]\d{0,3})\."
    r"(?P<module>[\w.]+))\.lora_(?P<factor>[AB])(?:\.default)?\.weight",
    re.ASCII,
)
_ENCODERS = re.compile(r"(^|\.)(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.")
_NOT_IMPLEMENTED = (
    *("use_dora", "modules_to_save", "lora_bias", "layer_replication", "target_parameters", "trainable_token_indices"),
    *("alora_invocation_tokens", "use_qalora", "fan_in_fan_out"),
)
# What only training reads, and what the tensors' own names already show.
_INERT = r"""
    auto_mapping | revision | inference_mode | task_type | peft_version | lora_dropout | megatron_core | runtime_config
    | qalora_group_size | layers_pattern | ensure_weight_tying | (eva|corda|astra|loftq|lora_ga|velora)_config
"""


def read_peft(folder: Path) -> tuple[list[Pair], Base]:
    path = folder / WEIGHTS
    settings = Settings(read_json(folder / CONFIG, MAX_CONFIG_BYTES), str(folder / CONFIG))
    settings.require("peft_type", "lora")
    settings.require("bias", "none")
    settings.refuse_set(_NOT_IMPLEMENTED)
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        why = "that start changes the base model's weights too; have PEFT convert the adapter to a plain LoRA"
        raise settings.unsupported("init_lora_weights", why)
    ranks = _Overridden(settings, "rank_pattern", settings.integer("r", 8, maximum=MAX_RANK))
    alphas = _Overridden(settings, "alpha_pattern", _alpha(settings))
    is_rank_stabilized, name = settings.flag("use_rslora"), settings.get("base_model_name_or_path")
    has_no_more_layers = _targets_every_layer(settings)
    settings.ignore(_INERT)
    settings.refuse_unread()

    header = read_safetensors_header(path)
    if header.metadata.get(VERSION_KEY, VERSION) != VERSION:
        raise UnsupportedError(f"{path} was saved by a newer jaxinfer; upgrade to read it")
    modules: defaultdict[tuple[str, ...], dict[str, StoredTensor]] = defaultdict(dict)
    for key, tensor in header.tensors.items():
        if match := _TENSOR.fullmatch(key):
            modules[match.group("path", "layers", "layer", "module")][match["factor"].lower()] = tensor
        elif _ENCODERS.search(key):
            warn_once(f"{folder} adapts an image or audio encoder too. jaxinfer loads the text model's part only")
        else:
            raise not_implemented(folder, key.removeprefix(_PREFIX))
    if len(layers_paths := {key[1] for key in modules}) > 1:
        raise ModelError(f"{path} has layers under {' and '.join(sorted(layers_paths)):.200}; a model has only one")

    pairs = []
    for (module_path, _, layer, module), tensors in modules.items():
        a, b = read_pair(path, module_path, tensors)
        if len(a) != ranks[module_path]:
            raise ModelError(
                f"{path} has the rank {len(a)} for {module_path:.200}, but {CONFIG} says {ranks[module_path]}; "
                "the two files are not from one adapter"
            )
        alpha = alphas[module_path] * (math.sqrt(len(a)) if is_rank_stabilized else 1.0)
        pairs.append(Pair(module, int(layer), a, b, alpha))
    architecture = header.metadata.get(ARCHITECTURE_KEY)
    architecture, name = (text if isinstance(text, str) else None for text in (architecture, name))
    return pairs, Base(architecture, False, has_no_more_layers, name, next(iter(layers_paths), PLAIN_LAYERS))


def _alpha(settings: Settings) -> Any:
    settings.number("lora_alpha", 8, minimum=-1e9, maximum=1e9)
    return settings.get("lora_alpha", 8)  # not rounded to float32, so that an adapter comes back as it was saved


def _targets_every_layer(settings: Settings) -> bool:
    targets, layers, excluded = map(settings.get, ("target_modules", "layers_to_transform", "exclude_modules"))
    names_no_layer = isinstance(targets, list) and not any(re.search(r"(^|\.)\d+\.", str(name)) for name in targets)
    return names_no_layer and layers is None and not excluded


class _Overridden:
    """A number for each module: that of the first pattern that matches whole parts at the end of its path."""

    def __init__(self, settings: Settings, key: str, default: float) -> None:
        self.settings, self.key, self.default = settings, key, default
        patterns = settings.get(key, {})
        if (
            not isinstance(patterns, dict)
            or len(patterns) > MAX_PATTERNS
            or not all(len(pattern) <= MAX_PATTERN_CHARACTERS for pattern in patterns)
            or not all(type(value) in (int, float) and abs(value) <= 1e9 for value in patterns.values())
        ):
            limits = f"{MAX_PATTERNS:,} patterns of up to {MAX_PATTERN_CHARACTERS} characters"
            raise settings.invalid(key, f"an object with a number for each of at most {limits}")
        try:
            if any(re.search(r"\{[\d,\s]*\d{3}", pattern) or pattern.count("{") > 2 for pattern in patterns):
                raise regex.error("too many repeats")  # compiling unrolls them
            self.patterns = [(regex.compile(rf"(.*\.)?({pattern})"), value) for pattern, value in patterns.items()]
        except (regex.error, RecursionError, ValueError, KeyError) as error:
            raise settings.invalid(key, f"an object whose keys are simple regular expressions ({error})") from None

    def __getitem__(self, path: str) -> Any:
        try:
            matching = (value for pattern, value in self.patterns if pattern.fullmatch(path, timeout=PATTERN_SECONDS))
            return next(matching, self.default)
        except (TimeoutError, MemoryError):
            raise self.settings.unsupported(self.key, "one of its patterns takes too long to match") from None


def write_peft(folder: Path, pairs: list[Pair], base: Base) -> None:
    """With one alpha and no `use_rslora`, since llama.cpp's converter reads nothing else. b takes up any difference."""
    rank = Counter(len(pair.a) for pair in pairs).most_common(1)[0][0]
    alpha = Counter(pair.alpha for pair in pairs).most_common(1)[0][0] or 1.0
    paths = [f"{base.layers_path}.{pair.layer}.{pair.module}" for pair in pairs]
    tensors = {}
    for path, pair in zip(paths, pairs, strict=True):
        if not (np.isfinite(pair.a).all() and np.isfinite(pair.b).all()):
            raise InputError(f"the adapter has NaN or infinity in {path}, so it was not saved; its training diverged")
        tensors[f"{_PREFIX}{path}.lora_A.weight"] = pair.a
        tensors[f"{_PREFIX}{path}.lora_B.weight"] = pair.b * np.float32(pair.alpha / alpha)
    is_plain = base.has_no_more_layers and base.layers_path == PLAIN_LAYERS
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {path: len(pair.a) for path, pair in zip(paths, pairs, strict=True) if len(pair.a) != rank},
        "target_modules": sorted({pair.module for pair in pairs}) if is_plain else paths,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    metadata = {"format": "pt", VERSION_KEY: VERSION} | (
        {ARCHITECTURE_KEY: base.architecture} if base.architecture else {}
    )
    try:
        if (folder / "config.json").exists():  # transformers would then load that model with the adapter
            raise InputError(f"{folder} holds a model; save the adapter in a folder of its own")
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / CONFIG) as config_path, replacing(folder / WEIGHTS) as weights_path:
            config_path.write_text(json.dumps(config, indent=2) + "\n")
            _write_safetensors(weights_path, tensors, metadata)
    except OSError as error:
        raise InputError(f"cannot write the adapter to {folder}: {error.strerror}") from None


def _write_safetensors(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    table: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        table[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, *(tensor.tobytes() for tensor in tensors.values())])
