"""One part's weights in one layer, and the ops that apply them."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxinfer import sharding
from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.reference.rowwise import rounded_product
from jaxinfer.ops.linear import linear

Stack = dict[str, Any]  # by role, a `StackedWeight` or a `Norm` over all the layers whose part has these tensors


class Weights(struct.PyTreeNode):
    """A stack and an index into it: slicing a layer out would copy it before each kernel."""

    roles: Stack
    index: jax.Array
    count: jax.Array  # the step's tokens that are not padding
    backend: Backend = struct.field(pytree_node=False)
    shares: int = struct.field(pytree_node=False)

    def linear(
        self, x: Any, *roles: str, norm: str | None = None, feeds: str | None = None, **options: Any
    ) -> tuple[Any, ...]:
        """`ops.linear.linear`, with weights named by role."""
        named = {option: self.roles[role] for option, role in (("norm", norm), ("feeds", feeds)) if role}
        matrices = tuple(self.roles[role] for role in roles)
        return linear(x, matrices, self.index, self.count, self.backend, **named, **options)

    def norm(self, x: jax.Array, role: str) -> jax.Array:
        return self.backend.kernels.rms_norm(x, self.roles[role], self.index, self.count)

    def add_to_stream(
        self, stream: jax.Array, x: Any, role: str, norm: str | None = None, scale: float = 1.0
    ) -> jax.Array:
        """`stream + scale * norm(x times the role's matrix)`. Devices split the matrix's columns."""
        if norm is None and scale == 1 and self.shares == 1:
            return self.linear(x, role, residual=stream)[0]
        (output,) = self.linear(x, role)
        if self.shares > 1:
            output = sharding.add_up(output)
        return stream + scaled(self.norm(output, norm) if norm else output, scale)


def scaled(x: jax.Array, scale: float) -> jax.Array:
    """The same bits whatever XLA fuses it with."""
    return x if scale == 1 else rounded_product(x, jnp.float32(scale))
