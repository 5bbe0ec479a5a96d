"""The adapters of an `LLM`: reading its `lora` option, their names and bytes, and putting them beside the weights."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from jaxinfer.backends.storage import host_zeros
from jaxinfer.config import ModelConfig
from jaxinfer.errors import InputError
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.lora.adapter import LoRA, digest, fitted, read_adapter
from jaxinfer.lora.banks import Banks, banks_for
from jaxinfer.models.block import Block
from jaxinfer.models.spec import ADAPTER_TENSOR
from jaxinfer.quant.formats import F32

MAX_ADAPTERS, MAX_NAME_CHARACTERS = 256, 128
Adapter = str | os.PathLike[str] | LoRA
LoraOption = Adapter | Mapping[str, Adapter] | None


@dataclass(frozen=True, eq=False)
class ServedAdapters:
    """By name. The name None stands alone, for an adapter that every request gets."""

    by_name: Mapping[str | None, LoRA]

    @classmethod
    def read(cls, option: Any, config: ModelConfig) -> "ServedAdapters":
        """It copies the values, so later changes to the files or the arrays do not reach it."""
        if isinstance(option, cls):
            return option
        if isinstance(option, Mapping):
            if len(option) > MAX_ADAPTERS:
                raise InputError(f"lora has {len(option):,} adapters; the limit is {MAX_ADAPTERS}")
            for name in option:
                if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
                    raise InputError(f"an adapter's name is 1 to {MAX_NAME_CHARACTERS} characters, not {name!r:.60}")
        elif isinstance(option, list | tuple | set):
            raise InputError("lora takes one adapter, or a dict of several by name, as in {'sql': 'sql-adapter'}")
        given = option if isinstance(option, Mapping) else {} if option is None else {None: option}

        def read_one(name: str | None, adapter: Any) -> LoRA:
            if isinstance(adapter, LoRA):
                return fitted(adapter, config, "the adapter" if name is None else f"the adapter {name!r}")
            return read_adapter(adapter, config)

        return cls({name: read_one(name, adapter) for name, adapter in given.items()})

    def __bool__(self) -> bool:
        return bool(self.by_name)

    @property
    def names(self) -> tuple[str, ...]:
        """Those that a request may choose."""
        return tuple(name for name in self.by_name if name is not None)

    @cached_property
    def digests(self) -> list[str]:
        """By `Sequence.adapter`. The base model's is empty."""
        return [""] * (None not in self.by_name) + [digest(adapter) for adapter in self.by_name.values()]

    def banks(self, block: Block) -> Banks:
        return banks_for(block, [(each.factors, each.base) for each in self.by_name.values()], for_serving=True)

    def attached(self, block: Block, device: jax.Device | None) -> Block:
        """Without a device, the banks are shapes."""
        if not self:
            return block

        def placed(bank: Any) -> Any:
            if device is None:
                return jax.ShapeDtypeStruct(bank.shape, bank.dtype)
            memory = host_zeros(bank)  # on huge pages, like the weights
            memory[...] = bank
            return jax.device_put(memory, device, may_alias=True)

        return block.replace(adapters=jax.tree.map(placed, self.banks(block)))


NO_ADAPTERS = ServedAdapters({})


def planned_tensors(block: Block) -> dict[str, TensorInfo]:
    """For the memory plan: a stand-in among each layer's tensors, as large as its part of the block's adapters."""
    stack_bytes = [
        sum(factor.size * factor.dtype.itemsize // factor.shape[1] for factor in jax.tree.leaves(roles))
        for roles in block.adapters
    ]
    if not stack_bytes:
        return {}
    totals = (sum(stack_bytes[place[0]] for place in places if place) for places in block.places)
    return {f"blk.{layer}.{ADAPTER_TENSOR}": TensorInfo(F32, (total // 4,)) for layer, total in enumerate(totals)}
