"""A job's place among the processes of `jax.distributed`."""

import itertools
import sys

_YEAR_MS = 365 * 24 * 3600 * 1000
_meetings = itertools.count()


def own_shard() -> tuple[int, int] | None:
    """This process's index and the count of them; None if it runs alone."""
    jax = sys.modules.get("jax")
    if jax is None or not jax.distributed.is_initialized() or jax.process_count() == 1:
        return None
    return jax.process_index(), jax.process_count()


def wait_for_all() -> None:
    """JAX aborts every process five minutes after the first one exits, and shards may finish hours apart."""
    from jax._src.distributed import global_state  # the public barrier is a collective, with a timeout of its own

    assert global_state.client is not None
    global_state.client.wait_at_barrier(f"jaxinfer-batch-{next(_meetings)}", _YEAR_MS)
