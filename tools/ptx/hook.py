"""Makes this process run every Pallas GPU kernel as the PTX that a card would get. XLA's own ops stay on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax._src.pallas import mpmd, pallas_call
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxinfer.backends import gpu
from jaxinfer.errors import UnsupportedError
from jaxinfer.tools.targets import compiler
from jaxinfer.tools.targets.cards import Card, find_card
from tools.ptx import program
from tools.ptx.compiled import launch_for


def _lower(card: Card, primitive: Primitive, context: Any, *operands: Any, **parameters: Any) -> Any:
    if parameters["interpret"]:
        raise UnsupportedError("a kernel asks for Pallas's interpreter in a process that executes PTX")

    def call(*arrays: Any) -> Any:
        return primitive.bind(*arrays, **parameters)

    aliases = dict(parameters["input_output_aliases"])
    launch = launch_for(card, call, context.avals_in, aliases)
    run: Callable[..., Any] = mlir.lower_fun(
        lambda *arrays: program.execute(launch, arrays, context.avals_out, aliases)
    )
    return run(context, *operands)


def install(choice: str) -> str:
    """Call it once, before any kernel is traced. Returns the name of the back end that now executes PTX.

    `choice` is a card such as "rtx5060", or "rtx5060:mosaic" for the other lowering. The interpreted back end lends its
    name, since it keeps its arrays on the CPU; but it gets the card's tuning, and nothing is interpreted.
    """
    name, _, lowering = choice.partition(":")
    if lowering not in ("", "mosaic"):
        raise UnsupportedError(f"{choice!r} must be a card, or a card and ':mosaic'")
    card = find_card(name)
    compiler.described_device(card)  # says how to install the compiler, if it is missing
    tuning = compiler.card_backend(card, lowering or "gpu").tuning
    gpu.default_tuning = lambda name: tuning
    for primitive in pallas_call.pallas_call_p, mpmd.mpmd_map_p:  # Triton's launch and Mosaic GPU's
        mlir.register_lowering(primitive, partial(_lower, card, primitive), platform="cpu")
    return "interpret-mosaic" if tuning.lowering == "mosaic" else "interpret"
