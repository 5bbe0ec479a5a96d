"""The forms in which files keep experts, each turned into three tensors a layer: gate, up and down.

| Form | Files |
|---|---|
| [experts, rows, columns] for each role | most GGUFs; nothing is left to do |
| Gate and up fused, the gate's rows first | some GGUFs, and newer folders |
| A matrix for each expert | older folders |
| Gate and up fused row by row; floats transposed, or MXFP4 as blocks and scales | gpt-oss's folders |
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.loaders.stored import ALL, Located
from jaxinfer.models.parts.experts import EXPERT_ROLES, Experts
from jaxinfer.models.spec import ModelSpec
from jaxinfer.quant.formats import MXFP4, Format
from jaxinfer.sources.gguf_header import StoredTensor
from jaxinfer.sources.safetensors_header import BYTES

FUSED_ROLE = "ffn_gate_up_exps"
Reader = Callable[[int], np.ndarray]  # an expert's number to its rows, uint8 [rows, row bytes]


@dataclass(frozen=True)
class Gathered(Located):
    """A tensor that is in no one run of a file's bytes. It is put together an expert at a time."""

    experts: int
    read_expert: Reader

    def read_rows(self, chunk_rows: int, part: slice = ALL) -> Iterator[np.ndarray]:
        if len(self.tensor.shape) == 1:
            yield np.concatenate(list(map(self.read_expert, range(self.experts)))).reshape(1, -1)
            return
        rows, each = range(self.tensor.shape[0])[part], self.tensor.shape[0] // self.experts
        read = lru_cache(1)(self.read_expert)
        for first in rows[::chunk_rows]:
            end = min(first + chunk_rows, rows.stop)
            experts = range(first // each, -(-end // each))
            yield np.concatenate([read(e)[max(first - e * each, 0) : end - e * each] for e in experts])


def _rows(located: Located, first: int, count: int) -> np.ndarray:
    (rows,) = located.read_rows(count, slice(first, first + count))
    return rows


def _half_rows(fused: Located, half: int, expert: int) -> np.ndarray:
    rows = fused.tensor.shape[1] // 2
    return _rows(fused, (2 * expert + half) * rows, rows)


def _transposed(located: Located, expert: int) -> np.ndarray:
    """Floats [experts, columns, rows], or a bias [experts, rows]."""
    columns = located.tensor.shape[1] if len(located.tensor.shape) == 3 else 1
    values = _rows(located, expert * columns, columns).view(f"u{located.tensor.type.block_bytes}")
    return np.ascontiguousarray(values.T).view(np.uint8)


def _mxfp4(blocks: Located, scales: Located, expert: int) -> np.ndarray:
    """A folder packs neighbouring codes into a byte, and a GGUF those 16 apart."""
    _, rows, per_row = scales.tensor.shape
    pairs = _rows(blocks, expert * rows * per_row, rows * per_row).reshape(rows, per_row, 16)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(rows, per_row, 32)
    exponents = _rows(scales, expert * rows, rows)[..., None]
    return np.concatenate([exponents, codes[..., :16] | codes[..., 16:] << 4], -1).reshape(rows, -1)


class _Layer:
    """Replaces one layer's tensors in `found`. Any that it does not know stay, for `stored_model` to name."""

    def __init__(self, found: dict[str, Located], spec: ModelSpec, layer: int, is_gguf: bool, where: str) -> None:
        self.found, self.spec, self.layer, self.is_gguf, self.where = found, spec, layer, is_gguf, where
        self.experts = spec.config.layer_specs[layer].ffn.experts

    def name(self, role: str, kind: str = "weight") -> str:
        name = f"blk.{self.layer}.{role}.{kind}"
        if self.is_gguf:
            return name
        if role != FUSED_ROLE:
            return self.spec.tensors[name].hf_name
        fused = self.spec.family.hf_names.get(role, "mlp.experts.gate_up_proj")
        return f"model.layers.{self.layer}.{fused}" + "_bias" * (kind == "bias")

    def shape(self, role: str, kind: str = "weight") -> tuple[int, ...]:
        own = "ffn_gate_exps" if role == FUSED_ROLE else role
        experts, rows, *columns = self.spec.tensors[f"blk.{self.layer}.{own}.{kind}"].file_shape or ()
        return experts, rows * (2 if role == FUSED_ROLE else 1), *columns

    def take(self, name: str, shape: tuple[int, ...], type: Format | None = None) -> Located:
        if name not in self.found:
            raise ModelError(f"{self.where} lacks the tensor {name}; it is incomplete")
        tensor = self.found[name].tensor
        if tensor.shape != shape or (type or tensor.type) != tensor.type:
            raise ModelError(
                f"{self.where}: the tensor {name} is {tensor.type.name} {tensor.shape}, but the settings and the other "
                f"experts imply {(type or tensor.type).name} {shape}"
            )
        return self.found.pop(name)

    def put(self, role: str, kind: str, like: Located, read: Reader, type: Format | None = None) -> None:
        if (name := self.name(role, kind)) in self.found:
            raise ModelError(f"{self.where} is damaged: it holds {name} in two forms")
        tensor = StoredTensor(type or like.tensor.type, self.shape(role, kind), like.tensor.offset)
        self.found[name] = Gathered(like.path, tensor, self.experts, read)

    def split_fused(self) -> None:
        if (name := self.name(FUSED_ROLE)) in self.found:
            fused = self.take(name, self.shape(FUSED_ROLE))
            for half, role in enumerate(EXPERT_ROLES[:2]):
                self.put(role, "weight", fused, partial(_half_rows, fused, half))

    def join_separate(self, role: str) -> None:
        stem, _, projection = self.name(role).rpartition(".")
        names = [f"{stem}.{expert}.{projection}.weight" for expert in range(self.experts)]
        if first := self.found.get(names[0]):
            each = [self.take(name, self.shape(role)[1:], first.tensor.type) for name in names]
            self.put(role, "weight", first, lambda expert: _rows(each[expert], 0, first.tensor.shape[0]))

    def untangle(self, role: str, kind: str) -> None:
        name, (experts, rows, *columns) = self.name(role, kind), self.shape(role, kind)
        if columns and f"{name}_blocks" in self.found:
            shape = experts, rows, columns[0] // MXFP4.block_values
            source = self.take(f"{name}_blocks", (*shape, 16), BYTES)
            read, type = partial(_mxfp4, source, self.take(f"{name}_scales", shape, BYTES)), MXFP4
        else:
            source = self.take(name, (experts, *columns, rows))
            read, type = partial(_transposed, source), source.tensor.type
        roles = EXPERT_ROLES[:2] if role == FUSED_ROLE else (role,)
        for first, own in enumerate(roles):
            self.put(own, kind, source, partial(_every_nth_row, read, first, len(roles)), type)


def _every_nth_row(read: Reader, first: int, step: int, expert: int) -> np.ndarray:
    return read(expert)[first::step]


def gather_experts(found: Mapping[str, Located], spec: ModelSpec, is_gguf: bool, where: str) -> dict[str, Located]:
    """A file's tensors, with the experts' under the names and shapes that the model declares."""
    gathered = dict(found)
    for number, parts in enumerate(spec.config.layer_specs):
        if not isinstance(parts.ffn, Experts):
            continue
        layer = _Layer(gathered, spec, number, is_gguf, where)
        if spec.family.interleaves_experts and not is_gguf:
            for role in FUSED_ROLE, "ffn_down_exps":
                layer.untangle(role, "weight")
                layer.untangle(role, "bias")
            continue
        layer.split_fused()
        for role in () if is_gguf else EXPERT_ROLES:
            layer.join_separate(role)
    return gathered
