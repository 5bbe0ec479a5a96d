"""A vocabulary from the files of a Hugging Face folder."""

from pathlib import Path
from typing import Any

from jaxinfer.errors import JaxinferError, ModelError, UnsupportedError
from jaxinfer.sources import layout
from jaxinfer.sources.files import read_json, read_text
from jaxinfer.text.tokenizer import bpe, sentencepiece
from jaxinfer.text.tokenizer.splittings import SPLITTINGS
from jaxinfer.text.tokenizer.vocabulary import BYTE_TOKEN, MAX_TOKENS, SPACE, SpacePrefix, TokenType, Vocabulary

Json = dict[str, Any]

# vocab.json and merges.txt leave the splitting and the normalizer to the tokenizer's class.
_OLDER_CLASSES = {"Qwen2Tokenizer": ("qwen2", {"type": "NFC"}), "GPT2Tokenizer": ("gpt-2", None)}


def read(folder: Path) -> Vocabulary | None:
    """None if the folder has no tokenizer."""
    try:
        return _read(folder)
    except JaxinferError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:  # valid JSON of another shape
        raise ModelError(
            f"the tokenizer files in {folder} are not laid out as expected ({error!r:.120}); download them again"
        ) from None


def exists(folder: Path) -> bool:
    older = all((folder / name).exists() for name in (layout.VOCAB, layout.MERGES))
    return any((folder / name).exists() for name in layout.TOKENIZERS) or (
        older and _older_class(folder) in _OLDER_CLASSES
    )


def model_vocabulary_size(folder: Path) -> int:
    size = next((config["vocab_size"] for config in _configs(folder) if config.get("vocab_size")), 0)
    return size if isinstance(size, int) and size <= MAX_TOKENS else 0


def _configs(folder: Path) -> list[Json]:
    """config.json, after the text model's settings that a multimodal checkpoint nests in it. Either may hold ids."""
    config = _optional(folder / "config.json")
    return [part for part in (config.get("text_config"), config) if isinstance(part, dict)]


def read_template(path: Path) -> str:
    """Blank lines that an editor left after the last tag would otherwise end every prompt."""
    source = read_text(path)
    return source.rstrip() if source.rstrip().endswith("%}") else source


def _read(folder: Path) -> Vocabulary | None:
    config = _optional(folder / "special_tokens_map.json")
    config |= {key: value for key, value in _optional(folder / "tokenizer_config.json").items() if value is not None}
    if (folder / "tokenizer.json").exists():
        fields, added = _from_tokenizer_json(read_json(folder / "tokenizer.json"), folder / "tokenizer.json", config)
    elif (folder / "tokenizer.model").exists():
        fields, added = _from_sentencepiece(folder, config)
    elif exists(folder):
        fields, added = _from_tokenizer_json(_older_description(folder, config), folder / layout.VOCAB, config)
    else:
        return None
    added |= {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
    tokens, types = fields["tokens"], fields["types"]
    _place_added_tokens(fields, added, config)

    model_configs = [_optional(folder / "generation_config.json"), *_configs(folder)]

    def configured_ids(role: str) -> list[int]:
        return listed_ids(f"{role}_token_id")

    def listed_ids(key: str) -> list[int]:
        values = [part.get(key) for part in model_configs]
        flat = [index for value in values for index in (value if isinstance(value, list) else [value])]
        return [index for index in flat if isinstance(index, int) and 0 <= index < len(tokens)]

    def token_id(role: str, default: str | None = None) -> int | None:
        text = _content(config.get(f"{role}_token"))
        named = [tokens.index(text)] if text is not None and text in tokens else []
        if text is not None and not named and role in ("bos", "eos") and not configured_ids(role):
            raise ModelError(f"the tokenizer files in {folder} name the {role}_token {text!r:.40}, which is no token")
        usual = [tokens.index(default)] if not fields["byte_level"] and default in tokens else []
        return next(iter(named + configured_ids(role) + usual), None)

    unk_id = types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else token_id("unk", "<unk>")
    if unk_id is not None and not fields["byte_level"]:
        types[unk_id] = TokenType.UNKNOWN
    fields["add_bos"] = _flag(config, "add_bos_token", fields["add_bos"])
    appended = fields.pop("appended", None)
    if appended is not None and appended in tokens:
        fields["appended_id"] = tokens.index(appended)
    elif config.get("add_eos_token") is True:
        fields["appended_id"] = token_id("eos", "</s>")
    return Vocabulary(
        **fields,
        bos_id=token_id("bos", "<s>"),
        eos_id=token_id("eos", "</s>"),
        unk_id=unk_id,
        pad_id=token_id("pad"),
        end_ids=set(configured_ids("eos")),
        suppressed_ids=set(listed_ids("suppress_tokens")),
        strips_left={index for index, token in added.items() if token.get("lstrip")},
        strips_right={index for index, token in added.items() if token.get("rstrip")},
        templates=_templates(folder, config),
    )


def _from_sentencepiece(folder: Path, config: Json) -> tuple[Json, dict[int, Json]]:
    fields, has_prefix = sentencepiece.read_model(folder / "tokenizer.model")
    fields |= {"byte_level": False, "add_bos": True, "space_prefix": _configured_prefix(config, has_prefix)}
    return fields, {index: {"content": text} for text, index in _optional(folder / "added_tokens.json").items()}


def _older_class(folder: Path) -> str:
    return str(_optional(folder / "tokenizer_config.json").get("tokenizer_class")).removesuffix("Fast")


def _older_description(folder: Path, config: Json) -> Json:
    """The tokenizer.json that transformers would make of vocab.json and merges.txt."""
    splitting, normalizer = _OLDER_CLASSES[_older_class(folder)]
    if _flag(config, "add_prefix_space", False):
        raise UnsupportedError(
            f"{folder} sets add_prefix_space, which needs a tokenizer.json; save the tokenizer again"
        )
    lines = [line.strip() for line in read_text(folder / layout.MERGES).split("\n")]
    merges = [line for line in lines if line and not line.startswith("#version")]
    added = _optional(folder / "added_tokens.json")
    return {
        "model": {"vocab": read_json(folder / layout.VOCAB), "merges": merges},
        "normalizer": normalizer,
        "pre_tokenizer": SPLITTINGS[splitting].pre_tokenizer(),
        "added_tokens": [{"id": index, "content": text} for text, index in added.items()],
    }


def _from_tokenizer_json(description: Json, path: Path, config: Json) -> tuple[Json, dict[int, Json]]:
    model = description["model"]
    if model.get("type", "BPE") != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise UnsupportedError(f"{path} is a {model.get('type')!s:.40} tokenizer; only plain BPE is supported")
    ids = model["vocab"]
    if min(ids.values()) < 0 or max(ids.values()) >= MAX_TOKENS:
        raise ModelError(f"{path} has token ids outside 0 to {MAX_TOKENS:,}")
    tokens = [""] * (max(ids.values()) + 1)
    for token, index in ids.items():
        tokens[index] = token
    types: list[int] = [1] * len(tokens)
    if len(ids) < len(tokens):
        for index in (index for index, token in enumerate(tokens) if not token):
            tokens[index], types[index] = f"[PAD{index}]", TokenType.UNUSED

    normalizers, splits = bpe.steps(description.get("normalizer")), bpe.steps(description.get("pre_tokenizer"))
    fields = {"tokens": tokens, "types": types, "merges": model["merges"]}
    fields["ignore_merges"] = bool(model.get("ignore_merges"))
    fields["byte_level"] = any(step["type"] == "ByteLevel" for step in splits)
    processors = bpe.steps(description.get("post_processor"))
    frames = [step["single"] for step in processors if step["type"] == "TemplateProcessing"]
    fields["add_bos"] = any("SpecialToken" in frame[0] for frame in frames)
    if frames and "SpecialToken" in frames[-1][-1]:
        fields["appended"] = frames[-1][-1]["SpecialToken"]["id"]
    if not fields["byte_level"]:
        if not any(map(_handles_spaces, normalizers + splits)):
            raise UnsupportedError(f"{path} is neither a byte-level nor a SentencePiece tokenizer")
        for index, token in enumerate(tokens):
            if token.startswith("<0x") and BYTE_TOKEN.fullmatch(token):
                types[index] = TokenType.BYTE
        # transformers, too, lets an explicit add_prefix_space overrule the file.
        stated = "add_prefix_space" in config
        fields["space_prefix"] = _configured_prefix(config, True) if stated else _prefix_of(normalizers + splits)
        normalizers = [step for step in normalizers if not _handles_spaces(step)]
        splits = [kept for step in splits for kept in _without_prefix(step)]
    fields["normalizer"] = {"type": "Sequence", "normalizers": normalizers} if normalizers else None
    fields["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splits} if splits else None
    return fields, {token["id"]: token for token in description.get("added_tokens") or []}


def _handles_spaces(step: Json) -> bool:
    return step["type"] == "Metaspace" or SPACE in (step.get("prepend"), step.get("content"))


def _without_prefix(step: Json) -> list[Json]:
    """The Tokenizer class writes the prefix and the space symbols itself; only a Metaspace's splitting is left."""
    if step["type"] == "Split" and step.get("pattern") == {"String": " "} and not step.get("invert"):
        return []  # Gemma's, which finds no space left to split at
    if step["type"] != "Metaspace":
        return [step]
    split = {"type": "Split", "pattern": {"String": SPACE}, "behavior": "MergedWithNext", "invert": False}
    return [split] if step.get("split", True) else []


def _prefix_of(steps: list[Json]) -> SpacePrefix:
    for step in steps:
        if step["type"] == "Prepend":
            return "always"
        if step["type"] == "Metaspace" and step.get("add_prefix_space", True):
            return step.get("prepend_scheme", "always")
    return "never"


def _configured_prefix(config: Json, default: bool) -> SpacePrefix:
    if not _flag(config, "add_prefix_space", default):
        return "never"
    return "always" if _flag(config, "legacy", True) else "first"


def _place_added_tokens(fields: Json, added: dict[int, Json], config: Json) -> None:
    tokens, types = fields["tokens"], fields["types"]
    if not all(0 <= index < MAX_TOKENS and isinstance(token["content"], str) for index, token in added.items()):
        raise ValueError(f"an added token has no text, or an id outside 0 to {MAX_TOKENS:,}")
    for index in range(len(tokens), max(added, default=0) + 1):
        tokens.append(f"[PAD{index}]")
        types.append(TokenType.UNUSED)
    if "scores" in fields:
        fields["scores"] += [0.0] * (len(tokens) - len(fields["scores"]))
    named = [config.get(f"{role}_token") for role in ("bos", "eos", "unk", "pad")]
    special = {_content(token) for token in [*named, *config.get("additional_special_tokens", [])]}
    for index, token in added.items():
        tokens[index] = token["content"]
        if types[index] not in (TokenType.UNKNOWN, TokenType.CONTROL):
            is_control = token.get("special") or token["content"] in special
            types[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def _templates(folder: Path, config: Json) -> dict[str, str]:
    if (folder / "chat_template.jinja").exists():
        found: Any = read_template(folder / "chat_template.jinja")
    else:
        found = config.get("chat_template") or _optional(folder / "chat_template.json").get("chat_template") or []
    named = {"default": found} if isinstance(found, str) else {entry["name"]: entry["template"] for entry in found}
    named |= {
        key: read_template(folder / file) for key, file in layout.TEMPLATE_FILES.items() if (folder / file).exists()
    }
    return {key: named[key] for key in layout.TEMPLATE_FILES if isinstance(named.get(key), str)}


def _flag(config: Json, key: str, default: bool) -> bool:
    value = config.get(key, default)
    if value not in (True, False):
        raise ModelError(f"{key} in tokenizer_config.json is {value!r:.40}; write true or false, without quotes")
    return bool(value)


def _content(token: Any) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _optional(path: Path) -> Json:
    return read_json(path) if path.exists() else {}
