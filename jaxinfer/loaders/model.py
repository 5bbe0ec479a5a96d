"""The functional layer's way in."""

from os import PathLike

from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.forks import refuse_if_forked
from jaxinfer.loaders.assemble import assemble
from jaxinfer.loaders.held import warn_of_widening
from jaxinfer.loaders.open import open_checkpoint
from jaxinfer.models.decoder import Decoder


def load_model(
    model: str | PathLike[str],
    *,
    quantize: str | None = None,
    backend: str = "auto",
    num_loops: int | None = None,
    revision: str | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Decoder:
    """Loads a GGUF file, a Hugging Face folder or a hub id as a pytree. `num_loops` overrides the number of passes."""
    refuse_if_forked()
    chosen = choose_backend(backend, threads)
    checkpoint = open_checkpoint(model, quantize=quantize, revision=revision, threads=threads, progress=progress)
    warn_of_widening(checkpoint.config, checkpoint.tensors, chosen)
    return assemble(checkpoint, chosen, num_loops=num_loops, progress=progress)
