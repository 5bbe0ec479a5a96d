"""Opening a Hugging Face folder of safetensors, whole or sharded."""

from collections.abc import Sequence
from pathlib import Path

from jaxinfer.errors import ModelError
from jaxinfer.loaders.stored import Located, StoredModel, check_tensors
from jaxinfer.models.hf_config import spec_from_hf
from jaxinfer.models.spec import hf_name
from jaxinfer.sources import layout
from jaxinfer.sources.files import read_json
from jaxinfer.sources.ggml_types import GGML_TYPES_BY_NAME
from jaxinfer.sources.gguf_header import StoredTensor
from jaxinfer.sources.safetensors_header import read_safetensors_header

_DTYPES = {"float32": "F32", "float16": "F16"}


def open_folder(name: str, folder: Path, shards: Sequence[Path]) -> StoredModel:
    """Without `shards`, the tensors are those that config.json implies."""
    config = read_json(folder / layout.CONFIG)
    spec = spec_from_hf(config, f"the {layout.CONFIG} of {name}")
    shapes = spec.shapes()
    if not shards:
        kind = GGML_TYPES_BY_NAME[_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "BF16")]
        implied = {key: Located(None, StoredTensor(kind, shape, 0)) for key, shape in shapes.items()}
        return StoredModel(name, spec, implied, is_gguf=False)

    # Older checkpoints store RoPE's frequencies, and some tied ones a copy of the embeddings.
    unused = (".rotary_emb.inv_freq", *spec.family.unused_tensors, *(["lm_head.weight"] if spec.tied else []))
    found: dict[str, Located] = {}
    for path in shards:
        for key, tensor in read_safetensors_header(path).tensors.items():
            if key in found:
                raise ModelError(f"{name} holds the tensor {key:.200} in two shards; download it again")
            found[key] = Located(path, tensor)
    if spec.tied and "lm_head.weight" in found and "model.embed_tokens.weight" not in found:
        found = {key.replace("lm_head", "model.embed_tokens"): located for key, located in found.items()}
    found = {key: located for key, located in found.items() if not key.endswith(unused)}
    gguf_names = {hf_name(key): key for key in shapes}
    check_tensors(found, {key: shapes[gguf_name] for key, gguf_name in gguf_names.items()}, name)
    return StoredModel(name, spec, {gguf_names[key]: located for key, located in found.items()}, is_gguf=False)
