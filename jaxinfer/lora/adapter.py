"""`LoRA`: an adapter that can be trained, saved, loaded and served."""

import hashlib
import math
import os
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.config import ModelConfig
from jaxinfer.errors import InputError, ModelError, whole_number
from jaxinfer.lora.banks import Banks, banks_for
from jaxinfer.lora.factors import MAX_RANK, Base, Factors, Pair, stacked, struct, unstacked
from jaxinfer.lora.gguf import read_gguf
from jaxinfer.lora.matrices import Matrix, matched, matrices_of, order_of
from jaxinfer.lora.peft import read_peft, write_peft
from jaxinfer.models.block import Block
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.exporting import register_for_export
from jaxinfer.models.parts.experts import ROUTER_ROLES
from jaxinfer.sources.adapters import find_adapter


class LoRA(struct.PyTreeNode):
    """A low-rank adapter as a pytree of float32 arrays. `model.with_lora` and `LLM(lora=...)` apply it."""

    factors: dict[str, Factors]  # by module, such as "self_attn.q_proj"
    base: Base = struct.field(pytree_node=False)

    @classmethod
    def init(
        cls,
        model: Decoder,
        rank: int = 8,
        *,
        key: jax.Array,
        alpha: float | None = None,
        targets: str | Iterable[str] | None = None,
    ) -> "LoRA":
        """An adapter that changes nothing until it is trained. Its scale is `alpha / rank`, and by default 1.

        `targets` names matrices as PEFT does ("q_proj") or as GGUF does ("attn_q"). By default it is all those of the
        layers but a mixture's router and its routed experts.
        """
        config, rank = _config_of(model), whole_number("rank", rank, 1, MAX_RANK)
        alpha = rank if alpha is None else alpha
        if isinstance(alpha, bool) or not isinstance(alpha, Real) or not 0 < alpha < math.inf:
            raise InputError(f"alpha={alpha!r:.40} must be a positive number")
        if not isinstance(key, jax.Array | np.ndarray):
            raise InputError(f"key={key!r:.40} must be a JAX random key, such as jax.random.key(0)")
        pairs = []
        for matrix in _targeted(config, targets):
            a, b = (np.zeros(shape, np.float32) for shape in ((rank, matrix.shape[1]), (matrix.shape[0], rank)))
            pairs.append(Pair(matrix.hf_module, matrix.layer, a, b, float(alpha)))
        factors = {}
        for number, (name, group) in enumerate(stacked(pairs).items()):
            bound = group.a.shape[2] ** -0.5  # as in PEFT
            a = jax.random.uniform(jax.random.fold_in(key, number), group.a.shape, jnp.float32, -bound, bound)
            factors[name] = group.replace(a=a, b=jnp.asarray(group.b))
        return cls(factors, Base(config.architecture, has_no_more_layers=True, name=model.origin.hugging_face_name))

    @classmethod
    def load(
        cls, adapter: str | os.PathLike[str], model: Decoder | None = None, *, revision: str | None = None
    ) -> "LoRA":
        """Reads a PEFT folder, a GGUF adapter or a hub id.

        With a `model`, it checks at once that the two fit, and gives a GGUF's matrices PEFT's names and order.
        """
        loaded = read_adapter(adapter, None if model is None else _config_of(model), revision)
        return jax.tree.map(jnp.asarray, loaded)  # type: ignore[no-any-return]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that `load`, PEFT and llama.cpp's converter read, in place of any adapter that is there."""
        if not isinstance(folder, str | os.PathLike):
            raise InputError(f"the folder must be text or a Path, not {folder!r:.60}")
        if self.base.is_gguf:
            raise InputError(
                "a GGUF adapter's order of rows depends on its model; use LoRA.load(path, model) to save it"
            )
        write_peft(Path(os.path.expanduser(folder)), list(unstacked(self.factors)), self.base)

    def bank_for(self, block: Block) -> Banks:
        """For `Decoder.with_lora`."""
        return banks_for(block, [(self.factors, self.base)], for_serving=False)


def read_adapter(adapter: str | os.PathLike[str], config: ModelConfig | None, revision: str | None = None) -> LoRA:
    """`LoRA.load`, with NumPy arrays."""
    path = find_adapter(adapter, revision)
    pairs, base = read_peft(path) if path.is_dir() else read_gguf(path)
    if not pairs:
        raise ModelError(f"{path} holds no LoRA matrices for a text model")
    loaded = LoRA(stacked(pairs), base)
    return loaded if config is None else fitted(loaded, config, os.fspath(adapter))


def fitted(adapter: LoRA, config: ModelConfig, where: str) -> LoRA:
    """As NumPy arrays with Hugging Face's names and order, and without matrices that the model never uses."""
    pairs = []
    for group, matrices in matched(config, adapter.factors, adapter.base, where):
        all_a, all_b = np.asarray(group.a, np.float32), np.asarray(group.b, np.float32)
        if not (np.isfinite(all_a).all() and np.isfinite(all_b).all()):
            raise InputError(f"{where} has NaN or infinity in {group.module}; its training diverged")
        for index, matrix in matrices.items():
            a, b = all_a[index], all_b[index]
            if adapter.base.is_gguf:
                a, b = order_of(config, matrix, False).to_file(*order_of(config, matrix, True).to_model(a, b))
            pairs.append(Pair(matrix.hf_module, matrix.layer, a, b, group.alpha))
    if not pairs:
        raise ModelError(f"{where} adapts no matrix that this model uses")
    return LoRA(stacked(pairs), replace(adapter.base, architecture=config.architecture, is_gguf=False))


def digest(adapter: LoRA) -> str:
    """32 hex digits for all of a `fitted` adapter's values. Stored state holds these, so the recipe must stay."""
    total = hashlib.sha256()
    for pair in sorted(unstacked(adapter.factors), key=lambda pair: pair[:2]):
        total.update(f"{pair.module} {pair.layer} {len(pair.a)} {pair.alpha:.6g}".encode())
        total.update(pair.a.tobytes() + pair.b.tobytes())
    return total.hexdigest()[:32]


def _config_of(model: Any) -> ModelConfig:
    if not isinstance(model, Decoder):
        raise InputError(f"model must be the result of `jaxinfer.load_model`, not {model!r:.60}")
    return model.config


def _targeted(config: ModelConfig, targets: Any) -> list[Matrix]:
    matrices = matrices_of(config)
    if targets is None or (isinstance(targets, str) and targets == "all-linear"):
        return [matrix for matrix in matrices if matrix.role not in ROUTER_ROLES]

    def is_named(matrix: Matrix, name: Any) -> bool:
        return name == matrix.role or f".{matrix.hf_module}".endswith(f".{name}")

    names = list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
    unknown = [name for name in names if not any(is_named(matrix, name) for matrix in matrices)]
    if unknown or not names:
        choices = ", ".join(dict.fromkeys(matrix.hf_module for matrix in matrices))
        raise InputError(f"targets has {unknown!r:.80}; an adapter of this model can change {choices}")
    return [matrix for matrix in matrices if any(is_named(matrix, name) for name in names)]


register_for_export(LoRA, Factors)
