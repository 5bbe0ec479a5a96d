"""The fixtures' targets and drafts. tests/data/drafts/README.md says what they are."""

import json
import shutil
from pathlib import Path

from safetensors.numpy import load_file, save_file

DATA = Path(__file__).parents[1] / "data" / "drafts"
LOOPED = DATA / "looped.gguf"


def target_of(draft):
    """A head is in its model's own files."""
    return DATA / draft if draft.startswith("qwen") else LOOPED


def edited_folder(name, folder, change_weights=None, **settings):
    shutil.copytree(DATA / name, folder)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | settings))
    if change_weights:
        save_file(change_weights(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder
