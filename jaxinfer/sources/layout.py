"""Which of the files in a folder or repository make up one model."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from jaxinfer.errors import ModelError, UnsupportedError, warn_once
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
TOKENIZERS = ("tokenizer.json", "tokenizer.model")
VOCAB, MERGES = "vocab.json", "merges.txt"  # what older tokenizers save in place of those
TEMPLATE_FILES = {name: f"additional_chat_templates/{name}.jinja" for name in ("default", "tool_use")}
DEFAULT_QUANTIZATION = "Q4_K_M"
MAX_PARTS = 1024

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.(gguf|safetensors))", re.IGNORECASE)
_NO_MODEL = re.compile(r"^\._|mmproj|imatrix\.gguf$", re.IGNORECASE)
_DRAFT = re.compile(r"(mtp|dflash|eagle3|dspark)-")  # in lower case only: Model-MTP-Q8_0.gguf is a whole model
_LABEL = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|MXFP4))(?=[-._/]|$)")


@dataclass(frozen=True)
class Source:
    """Either a GGUF (`headers` is set) or a Hugging Face folder (`folder` is set)."""

    name: str  # as the user gave it
    folder: Path | None = None  # holds config.json and the tokenizer's files
    headers: tuple[Header, ...] = ()  # one per part of a GGUF
    files: tuple[Path, ...] = ()  # GGUF parts or safetensors shards; may be empty if weights were not asked for
    remote_files: tuple[str, ...] = ()  # the parts' names in `repo`, while only their headers have been fetched
    repo: str | None = None
    revision: str | None = None  # the hub commit that the files come from

    @property
    def metadata(self) -> dict[str, Any]:
        """A GGUF's keys; empty for a folder."""
        return self.headers[0].metadata if self.headers else {}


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


def small_files(files: Collection[str]) -> list[str]:
    """Those of `files` that hold a folder's settings, tokenizer and templates, starting with config.json."""
    older_tokenizer = () if any(name in files for name in TOKENIZERS) else (VOCAB, MERGES)
    return [name for name in (*SMALL_FILES, *older_tokenizer, *TEMPLATE_FILES.values()) if name in files]


def gguf_models(files: Collection[str]) -> list[str]:
    """The first part of each GGUF model among `files`, less vision projectors, importance matrices and draft heads."""
    names = {name: PurePosixPath(name).name for name in _first_parts(files)}
    models = [name for name, base in names.items() if not _NO_MODEL.search(base)]
    models = [name for name in models if not _DRAFT.search(names[name])] or models
    # An imatrix-Q4_K_M.gguf is a model that was made with an importance matrix. Without a label it is the matrix.
    models = [name for name in models if "imatrix" not in names[name].lower() or _LABEL.search(name.upper())]
    return sorted(models, key=lambda name: ("imatrix" in names[name], name))


def _first_parts(files: Collection[str]) -> list[str]:
    return sorted({all_parts(name)[0] for name in files if name.lower().endswith(".gguf")})


def quantization_label(name: str) -> str:
    """`Q4_K_M` for `model-q4_k_m.gguf`; the name itself if it carries no label."""
    labels = _LABEL.findall(name.upper())
    return labels[-1] if labels else name


def matching_ggufs(files: Collection[str], wanted: str | None) -> list[str]:
    """The models that a file name, a quantization label or any other tag stands for; by default, the usual one."""
    models = gguf_models(files)
    if wanted is None:
        return models if len(models) == 1 else matching_ggufs(files, DEFAULT_QUANTIZATION)
    first = all_parts(wanted)[0].lower()
    tag = re.compile(rf"(^|[-./]){re.escape(wanted)}[-.]", re.IGNORECASE)  # as for llama.cpp's -hf
    matches = (
        [name for name in _first_parts(files) if first in (name.lower(), PurePosixPath(name).name.lower())]
        or [name for name in models if quantization_label(name) == wanted.upper()]
        or [name for name in models if tag.search(name)]
    )
    return _one_form_each(matches, files)


def _one_form_each(models: list[str], files: Collection[str]) -> list[str]:
    """A model may be there both whole and split. The first complete form stands for it."""
    forms: dict[str, str] = {}
    for name in sorted(models, key=lambda name: not all(part in files for part in all_parts(name))):
        forms.setdefault(_PART.sub(r"\g<stem>\g<suffix>", name), name)
    return list(forms.values())


def choose_gguf(files: Collection[str], wanted: str | None, where: str, *, is_repository: bool = False) -> str:
    """The first part of the GGUF asked for.

    A repository holds one model, so where the choice is open it gives what llama.cpp takes. A folder may hold any.
    """
    models, matches = gguf_models(files), matching_ggufs(files, wanted)
    if len(matches) == 1:
        return matches[0]
    if not models:
        raise ModelError(
            f"{where} has no GGUF file, so ':{wanted}' selects nothing; to quantize its weights while loading, "
            "leave that out and use quantize= (--quantize)"
        )
    models = _one_form_each(models, files)
    if wanted is None and len(models) == 1:
        return models[0]
    labels = [quantization_label(name) for name in models]
    choices = matches or [label if labels.count(label) == 1 else n for label, n in zip(labels, models, strict=True)]
    problem = f"{where} has {'several files for' if matches else 'no'} {wanted or DEFAULT_QUANTIZATION}"
    remedy = f"write {where}:CHOICE with one of {', '.join(choices)}"
    if not is_repository or (wanted is not None and not matches):
        raise ModelError(f"{problem}; {remedy}")
    chosen = (matches or matching_ggufs(files, "Q8_0") or models)[0]
    warn_once(f"{problem}, so {chosen} is used; for another, {remedy}")
    return chosen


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
        raise UnsupportedError(f"{where} holds a LoRA adapter; load its base model, and give this as lora= or --lora")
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
