"""The tokenizers in tests/data, each loaded once, and small ones built on the spot."""

import json
import lzma
import shutil
import tempfile
from functools import cache
from pathlib import Path

import gguf

from jaxinfer.text.chat.template import ChatTemplate
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer.bpe import BYTE_OF_SYMBOL
from jaxinfer.text.tokenizer.splittings import SPLITTINGS
from jaxinfer.text.tokenizer.vocabulary import Vocabulary

DATA = Path(__file__).parent.parent / "data"
NANBEIGE_VECTORS = json.loads((DATA / "nanbeige/tokenizer_vectors.json").read_text(encoding="utf-8"))
TEMPLATES = {
    "nanbeige": DATA / "nanbeige/chat_template.jinja",
    "qwen2.5": DATA / "templates/Qwen-Qwen2.5-7B-Instruct.jinja",
    "qwen3": DATA / "templates/Qwen-Qwen3-0.6B.jinja",
    "llama3.1": DATA / "templates/meta-llama-Llama-3.1-8B-Instruct.jinja",
    "llama3.2": DATA / "templates/meta-llama-Llama-3.2-3B-Instruct.jinja",
    "nemo": DATA / "templates/mistralai-Mistral-Nemo-Instruct-2407.jinja",
    "mistral": DATA / "templates/mistralai-Mistral-7B-Instruct-v0.2.jinja",
    "mistral-original": DATA / "templates/mistralai-Mistral-7B-Instruct-v0.2-original.jinja",
    "mistral-small": DATA / "templates/Mistral-Small-3.2-24B-Instruct-2506.jinja",
    "ministral": DATA / "templates/mistralai-Ministral-3-14B-Reasoning-2512.jinja",
    "qwen3.5": DATA / "templates/Qwen3.5-4B.jinja",
    "gemma3": DATA / "templates/like-gemma3.jinja",
    "gemma4": DATA / "templates/google-gemma-4-31B-it.jinja",
    "gemma4-first": DATA / "templates/google-gemma-4-first.jinja",
    "lfm2": DATA / "templates/like-lfm2.jinja",
    "smollm3": DATA / "templates/HuggingFaceTB-SmolLM3-3B.jinja",
    "granite3": DATA / "templates/ibm-granite-granite-3.3-2B-Instruct.jinja",
    "granite4": DATA / "templates/ibm-granite-granite-4.0.jinja",
    "granite3.1": DATA / "templates/ibm-granite-granite-3.1-1b-a400m-instruct.jinja",
    "qwen3.6": DATA / "templates/Qwen3.6-35B-A3B.jinja",
    "gpt-oss": DATA / "templates/openai-gpt-oss-120b.jinja",
}
CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
CONTROLS += ["<|python_tag|>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
CONTROLS += ["[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call_start|>", "<|tool_call_end|>", "<|tool_call|>"]
HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
CONTROLS += HARMONY
GEMMA4 = json.loads((DATA / "vocab/gemma-4-excerpt.json").read_text())


def write_nanbeige_folder(folder):
    """Nanbeige4.2-3B's config, tokenizer and template, as in its repository."""
    for path in (DATA / "nanbeige").glob("*.json"):
        shutil.copy(path, folder)
    (folder / "tokenizer.model").write_bytes(lzma.decompress((DATA / "nanbeige/tokenizer.model.xz").read_bytes()))
    return folder


def write_harmony_folder(folder, eos="<|return|>"):
    """gpt-oss's template, splitting and control tokens, over one token per byte."""
    description = {
        "model": {"vocab": BYTE_OF_SYMBOL, "merges": [], "ignore_merges": True},
        "pre_tokenizer": SPLITTINGS["gpt-4o"].pre_tokenizer(),
        "added_tokens": [{"id": index, "content": text, "special": True} for index, text in enumerate(HARMONY, 256)],
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
    shutil.copy(TEMPLATES["gpt-oss"], folder / "chat_template.jinja")
    return folder


def write_vocabulary(name, folder):
    """The GGUF of "llama-bpe", "llama-spm", "qwen2" or, cut down and so with other ids, "gemma-4"."""
    path = folder / f"{name}.gguf"
    if name == "gemma-4":
        keys = {key: GEMMA4[key] for key in ("tokens", "token_type", "merges")}
        keys |= {"model": "gemma4", "bos_token_id": 2, "eos_token_id": 1, "add_bos_token": False}
        return write_keys(path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    path.write_bytes(lzma.decompress((DATA / f"vocab/ggml-vocab-{name}.gguf.xz").read_bytes()))
    return path


@cache
def real_tokenizer(name):
    """One of "nanbeige", "llama-bpe", "llama-spm", "qwen2" and "gemma-4"."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        return Tokenizer.load(write_nanbeige_folder(folder) if name == "nanbeige" else write_vocabulary(name, folder))


def vectors(name):
    """(text, ids) pairs, without BOS."""
    if name == "nanbeige":
        return [(case["text"], case["ids"]) for case in NANBEIGE_VECTORS["text"]]
    stem = DATA / f"vocab/ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{stem}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{stem}.out").read_text().splitlines()
    renumbered = GEMMA4["ids"].index if name == "gemma-4" else int
    return [(text, [renumbered(int(token)) for token in line.split()]) for text, line in zip(texts, lines, strict=True)]


@cache
def byte_tokenizer(*user_defined):
    """One token per byte, and the control tokens of the templates in tests/data."""
    vocabulary = Vocabulary(
        byte_level=True,
        tokens=[*BYTE_OF_SYMBOL, *CONTROLS, *user_defined],
        types=[1] * 256 + [3] * len(CONTROLS) + [4] * len(user_defined),
        merges=[],
        pre_tokenizer=SPLITTINGS["gpt-2"].pre_tokenizer(),
        bos_id=256,
        eos_id=257,
    )
    return Tokenizer(vocabulary, "bytes")


@cache
def byte_chat(template):
    return ChatTemplate(byte_tokenizer(), TEMPLATES[template])


@cache
def gemma4_chat():
    """In its own vocabulary, where markers are tokens."""
    return ChatTemplate(real_tokenizer("gemma-4"), TEMPLATES["gemma4"])


def write_keys(path, keys):
    """A GGUF that holds `keys` and no tensors."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def user(content):
    return {"role": "user", "content": content}
