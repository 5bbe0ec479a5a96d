"""Lets `jax.export` serialize functions that take a model, a cache or an adapter."""

import pickle

from jax import export


def register_for_export(*nodes: type) -> None:
    """Their static fields are pickled, so an exported function is code in this way too, and must be trusted."""
    for node in nodes:
        name = f"jaxinfer.{node.__name__}"
        if issubclass(node, tuple):
            export.register_namedtuple_serialization(node, serialized_name=name)
        else:
            export.register_pytree_node_serialization(
                node, serialized_name=name, serialize_auxdata=pickle.dumps, deserialize_auxdata=pickle.loads
            )
