"""Which of the files in a folder or repository make up one model."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.sources.files import read_json
from jaxinfer.sources.gguf_header import Header

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
SMALL_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
)
DEFAULT_QUANTIZATION = "Q4_K_M"
MAX_PARTS = 1024

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.(gguf|safetensors))", re.IGNORECASE)
_LABEL = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|MXFP4))(?=[-._/]|$)")


def all_parts(name: str) -> list[str]:
    """The names of every part of the split file that `name` belongs to; `[name]` if it is not split."""
    match = _PART.fullmatch(name)
    if not match or not 1 <= int(match["count"]) <= MAX_PARTS:
        return [name]
    return [f"{match['stem']}-{i + 1:05}-of-{match['count']}{match['suffix']}" for i in range(int(match["count"]))]


def check_parts(headers: Sequence[Header], names: Sequence[str]) -> None:
    """The parts of a GGUF must be all there, in order, and of one model."""
    for number, (header, name) in enumerate(zip(headers, names, strict=True)):
        claimed = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if claimed != (number, len(headers)):
            raise ModelError(
                f"{name} has split.no {claimed[0]!r:.20} and split.count {claimed[1]!r:.20}, but was found as part "
                f"{number + 1} of {len(headers)}; keep all parts in one folder under their original names, "
                "NAME-00001-of-0000N.gguf"
            )
    found = [tensor for header in headers for tensor in header.tensors]
    if len(set(found)) != len(found) or headers[0].metadata.get("split.tensors.count", len(found)) != len(found):
        raise ModelError(f"the parts of {names[0]} do not belong together; download them again")


def gguf_models(files: Collection[str]) -> list[str]:
    """The first part of each GGUF model among `files`. Vision projectors and importance matrices are not models."""
    names = (name for name in files if name.lower().endswith(".gguf"))
    wanted = (name for name in names if not re.search(r"^\._|mmproj|imatrix\.gguf$", PurePosixPath(name).name.lower()))
    return sorted({all_parts(name)[0] for name in wanted})


def quantization_label(name: str) -> str:
    """`Q4_K_M` for `model-q4_k_m.gguf`; the name itself if it carries no label."""
    labels = _LABEL.findall(name.upper())
    return labels[-1] if labels else name


def matching_ggufs(files: Collection[str], wanted: str) -> list[str]:
    """The models that a quantization label or a file name stands for."""
    models = gguf_models(files)
    first = all_parts(wanted)[0].lower()
    by_name = [name for name in models if first in (name.lower(), PurePosixPath(name).name.lower())]
    return by_name or [name for name in models if quantization_label(name) == wanted.upper()]


def choose_gguf(files: Collection[str], wanted: str | None, where: str) -> str:
    """The first part of the GGUF asked for; by default the only one, or else the Q4_K_M one."""
    models = gguf_models(files)
    if not models:
        raise ModelError(
            f"{where} has no GGUF file, so ':{wanted}' selects nothing; to quantize its weights while loading, "
            "leave that out and use quantize= (--quantize)"
        )
    matches = models if wanted is None and len(models) == 1 else matching_ggufs(files, wanted or DEFAULT_QUANTIZATION)
    if len(matches) == 1:
        return matches[0]
    labels = [quantization_label(name) for name in models]
    choices = matches or [label if labels.count(label) == 1 else n for label, n in zip(labels, models, strict=True)]
    raise ModelError(
        f"{where} has {'several files for' if matches else 'no'} {wanted or DEFAULT_QUANTIZATION}; "
        f"write {where}:CHOICE with one of {', '.join(choices)}"
    )


def holds_gguf(files: Collection[str]) -> bool:
    """Whether GGUF is the only form of weights here. Such repositories often carry a config.json too."""
    has_safetensors = CONFIG in files and any(name.endswith(".safetensors") and "/" not in name for name in files)
    return bool(gguf_models(files)) and not has_safetensors


def shard_names(folder: Path, files: Collection[str], where: str) -> list[str]:
    """The safetensors files of the model in `folder`, which has or will have `files`."""
    if SINGLE in files:
        return [SINGLE]
    if INDEX in files:
        return _indexed_shards(folder / INDEX)
    candidates = {all_parts(name)[0] for name in files if name.endswith(".safetensors") and "/" not in name}
    if "adapter_model.safetensors" in candidates:
        raise UnsupportedError(f"{where} holds a LoRA adapter; merge it into its base model first")
    if len(candidates) == 1:
        return all_parts(candidates.pop())
    if candidates:
        raise ModelError(f"{where} has several safetensors models ({', '.join(sorted(candidates))}) and no {INDEX}")
    if any(name.endswith((".bin", ".pth", ".pt")) for name in files):
        raise UnsupportedError(f"{where} has pickled PyTorch weights only; use a safetensors or GGUF copy of the model")
    raise ModelError(f"{where} has no weights: found neither {SINGLE}, {INDEX} nor a GGUF file")


def _indexed_shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no weight_map; download it again")
    for name in weight_map.values():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\:\0]{1,200}\.safetensors", name):
            raise ModelError(f"{index} names the shard {name!r:.80}, which is not a safetensors file in its folder")
    return sorted(set(weight_map.values()))
