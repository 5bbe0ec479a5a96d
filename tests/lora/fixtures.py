"""The adapters in tests/data/lora, whose README says what they are."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

DATA = Path(__file__).parents[1] / "data" / "lora"
FAMILIES = DATA.parent / "families"
KEPT = slice(3, None, 8)  # the positions whose logits are stored
WEIGHTS = "adapter_model.safetensors"


def edited(folder, name="smollm3", tensors=lambda tensors: tensors, **settings):
    """A copy of a PEFT folder with other settings or tensors."""
    folder = Path(shutil.copytree(DATA / name, folder, dirs_exist_ok=True))
    config = json.loads((folder / "adapter_config.json").read_bytes())
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(tensors(load_file(folder / WEIGHTS)), folder / WEIGHTS)
    return folder


def trained(adapter, seed):
    """An adapter of this one's shapes, with random values."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 10, adapter)
