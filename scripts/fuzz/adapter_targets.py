"""The target for LoRA adapters' files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

import jax
from mutations import damage_bytes, damage_gguf, damage_json
from run import Case

from jaxinfer import LoRA, load_model
from jaxinfer.lora.adapter import read_adapter
from jaxinfer.sources.adapters import CONFIG, WEIGHTS
from jaxinfer.sources.gguf_header import read_header
from tests.lora.fixtures import DATA, FAMILIES


def _damaged_weights(data: bytes, draw: Random) -> bytes:
    end = 8 + int.from_bytes(data[:8], "little")
    if draw.random() < 0.4:
        return damage_bytes(data, draw, 0, draw.choice([end, None]))
    header = damage_json(data[8:end], draw)
    return len(header).to_bytes(8, "little") + header + data[end:]


@contextmanager
def adapters(folder: Path) -> Iterator[Case]:
    """A PEFT folder or a GGUF adapter: reading it, attaching it to its model, and saving it again."""
    bases = {"smollm3": "smollm3", "version-1": "smollm3", "lfm2": "lfm2", "qwen35": "qwen35"}
    models = {name: load_model(FAMILIES / base, backend="xla") for name, base in bases.items()}

    def case(draw: Random) -> None:
        name = draw.choice(list(bases))
        if (source := DATA / f"{name}.gguf").exists() and draw.random() < 0.4:
            path, header, data = folder / "adapter.gguf", read_header(source), source.read_bytes()
            path.write_bytes(damage_gguf(header, data, draw) if draw.random() < 0.7 else damage_bytes(data, draw))
        else:
            path = shutil.copytree(DATA / name, folder / "adapter", dirs_exist_ok=True)
            file, damage = draw.choice([(CONFIG, damage_json), (WEIGHTS, _damaged_weights)])
            (path / file).write_bytes(damage((path / file).read_bytes(), draw))
        adapter = read_adapter(path, models[name].config)
        jax.eval_shape(models[name].with_lora, adapter)
        adapter.save(folder / "saved")
        assert len(LoRA.load(folder / "saved").factors) <= len(adapter.factors)

    yield case
