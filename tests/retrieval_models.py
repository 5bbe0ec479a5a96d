"""Tiny seeded folders that are laid out like Qwen3-Embedding's and Qwen3-Reranker's.

tests/data/retrieval has what llama.cpp makes of them.
"""

import json
from pathlib import Path

import numpy as np

from tests.tiny_models import END_OF_TEXT, hf_config, hf_weights, write_folder

DATA = Path(__file__).parent / "data" / "retrieval"
SETTINGS = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "max_position_embeddings": 1024}
SETTINGS |= {"architectures": ["Qwen3ForCausalLM"]}
YES, NO = 265, 266
TEXTS = ["The capital of China is Beijing.", "é", "Gravity draws two bodies to each other. " * 5]
QUERY, INSTRUCTION = "What is gravity?", "Find the passage that answers the question"


def write_json(path, contents):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(contents))


def write_modules(folder, **modules):
    """sentence-transformers' list of modules, and each one's settings."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, settings) in enumerate(modules.items(), 1):
        listed.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if settings:
            write_json(folder / f"{number}_{kind}" / "config.json", settings)
    write_json(folder / "modules.json", listed)
    return folder


def write_embedder(folder, tied=True):
    """Its tensors' names lack `model.`, and its tokenizer appends <|endoftext|>, which is not its EOS."""
    settings = SETTINGS | {"tie_word_embeddings": tied}
    weights = hf_weights(hf_config("qwen3", **settings), dtype=np.float32)
    bare = {name.removeprefix("model."): values for name, values in weights.items() if name != "lm_head.weight"}
    folder = write_folder(folder, "qwen3", weights=bare, **settings)
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}
    special = {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [END_OF_TEXT], "tokens": ["<|endoftext|>"]}}
    pair = [text, {"Sequence": {"id": "B", "type_id": 0}}, end]
    _finish_tokenizer(
        folder, {"type": "TemplateProcessing", "single": [text, end], "pair": pair, "special_tokens": special}
    )
    flags = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    return write_modules(folder, Pooling=flags | {"include_prompt": True}, Normalize=None)


def write_reranker(folder):
    """Its output matrix is its own, as the 8B model's is, so llama.cpp's converter keeps only two rows of it."""
    folder = write_folder(folder, "qwen3", seed=1, dtype=np.float32, **SETTINGS)
    _finish_tokenizer(folder, None)
    return write_modules(folder, LogitScore={"true_token_id": YES, "false_token_id": NO})


def _finish_tokenizer(folder, post_processor):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {"ye": 264, "yes": YES, "no": NO}
    tokenizer["model"]["merges"] += ["y e", "ye s", "n o"]
    write_json(folder / "tokenizer.json", tokenizer | {"post_processor": post_processor})
    config = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", config | {"tokenizer_class": "PreTrainedTokenizerFast"})
