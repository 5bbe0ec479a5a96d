"""Reading an adapter that llama.cpp's converter has written."""

import re
from collections import defaultdict
from pathlib import Path

from jaxinfer.errors import ModelError
from jaxinfer.lora.factors import Base, Pair, not_implemented, read_pair
from jaxinfer.models.settings import Settings
from jaxinfer.sources.gguf_header import StoredTensor, read_header

_TENSOR = re.compile(r"blk\.(0|[1-9]\d{0,3})\.([\w.]+)\.weight\.lora_([ab])", re.ASCII)


def read_gguf(path: Path) -> tuple[list[Pair], Base]:
    header = read_header(path)
    keys = Settings(header.metadata, str(path))
    architecture = keys.get("general.architecture")
    if keys.get("general.type") != "adapter" or not isinstance(architecture, str):
        raise ModelError(f"{path} is not an adapter; if it is a model, give it as the model")
    keys.require("adapter.type", "lora")
    keys.refuse_set(["adapter.alora.invocation_tokens"])
    alpha = keys.number("adapter.lora.alpha", 0, minimum=-1e9, maximum=1e9)

    modules: defaultdict[tuple[str, int], dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in header.tensors.items():
        if not (match := _TENSOR.fullmatch(name)):
            raise not_implemented(path, name)
        modules[match[2], int(match[1])][match[3]] = tensor
    pairs = []
    for (module, layer), tensors in modules.items():
        a, b = read_pair(path, f"blk.{layer}.{module}", tensors)
        pairs.append(Pair(module, layer, a, b, alpha or float(len(a))))  # without an alpha, the scale is 1
    return pairs, Base(architecture, is_gguf=True)
