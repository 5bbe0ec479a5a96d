"""JAX's threads do not survive a fork, so a child that computes would wait for them for ever."""

import os
import sys

from jaxinfer.errors import UnsupportedError

_jax_was_running = False


def inherited_jax() -> bool:
    """Whether this process was forked from one that had started JAX."""
    return _jax_was_running


def refuse_if_forked() -> None:
    if _jax_was_running:
        raise UnsupportedError(
            "this process was forked from one that had started JAX, which does not survive a fork; start workers with "
            "multiprocessing.get_context('spawn') and load the model in each, or share one LLM between threads"
        )


def _note_fork() -> None:
    global _jax_was_running
    # Importing JAX starts nothing. Its first use makes a client for each platform.
    _jax_was_running = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
