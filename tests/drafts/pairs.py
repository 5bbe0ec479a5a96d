"""The fixtures' targets and drafts. tests/data/drafts/README.md says what they are."""

import json
import shutil
from pathlib import Path

from safetensors.numpy import load_file, save_file

DATA = Path(__file__).parents[1] / "data" / "drafts"
LOOPED = DATA / "looped.gguf"
NANBEIGE_DSPARK = {"architectures": ["Qwen3DSparkModel"], "block_size": 7, "markov_rank": 256, "mask_token_id": 5}
NANBEIGE_DSPARK |= {"target_layer_ids": [1, 11, 21, 31, 41]}


def target_of(draft):
    """A head is in its model's own files."""
    return DATA / draft if draft.startswith("qwen") else LOOPED


def five_layers(folder, **settings):
    """Only the config.json of a model with five layers of Nanbeige4.2-3B's shape."""
    sizes = {"hidden_size": 3072, "intermediate_size": 10752, "num_attention_heads": 48, "num_key_value_heads": 8}
    sizes |= {"model_type": "qwen3", "vocab_size": 166144, "num_hidden_layers": 5, "head_dim": 128}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(sizes | settings))
    return folder


def edited_folder(name, folder, change_weights=None, **settings):
    shutil.copytree(DATA / name, folder)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | settings))
    if change_weights:
        save_file(change_weights(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder
