"""A mixture of experts with its experts in RAM, against the same with them on the card."""

import statistics
from functools import partial

import jax
import numpy as np

from gpu_check.tasks.requests import QUIET, generate, prompts_of, tokens_per_second
from gpu_check.tasks.variants import Variant
from gpu_check.worker import Events, Result, Turn
from jaxinfer import LLM
from jaxinfer.backends.timing import best_seconds
from jaxinfer.formulas import Routing
from jaxinfer.tools.bench.rows import parse_row

_ROWS, _TINY_ROWS = ("decode-1", "decode-16", "prefill-512", "prefill-4096"), ("decode-1", "prefill-80")
_ROUNDS = 3
_LIMIT = (
    0.25  # of the logprobs' spread. The CPU rounds activations to 8 bits, and that makes some tokens change experts
)


def _distance(llms: dict[str, LLM], length: int) -> tuple[str, bool]:
    (tokens,) = prompts_of(length)
    card, ram = (np.array(llm.score([(tokens[:1], tokens[1:])])[0].token_logprobs) for llm in llms.values())
    error = np.median(abs(card - ram))
    return f"logprobs differ by {error:.1e} and spread by {card.std():.1e}", bool(error < _LIMIT * card.std())


def _kernel_seconds(llm: LLM) -> float:
    """Of one token in one layer on the CPU, with no device in the way."""
    experts = llm.engine.runner.split.experts
    part, kernels, layers = experts.part, experts.bus.host_backend.kernels, experts.layers
    random, turns = np.random.default_rng(0), 16  # each turn takes other experts, so that they come from memory
    chosen = np.int32([[random.permutation(part.experts)[: part.used]] for _ in range(turns)])
    x, shares = np.ones((1, layers[0].width), np.float32), np.ones((1, part.used), np.float32)

    def one_turn(layers: list, choice: jax.Array) -> jax.Array:
        return sum(kernels.experts(x, Routing(choice, shares), own, np.int32(0), 1, part.gate) for own in layers)

    every_turn = jax.jit(lambda layers: jax.lax.map(partial(one_turn, layers), chosen))
    return best_seconds(partial(every_turn, layers)) / turns / len(layers)


def placement(variant: Variant, model: str) -> Events:
    rows, steps = map(parse_row, _TINY_ROWS if variant.interpreted else _ROWS), 3 if variant.interpreted else 64
    options = {"backend": variant.backend(), "context": 256 if variant.interpreted else 8192, "max_batch": 16, **QUIET}
    places = {"on the card": "device", "in RAM": "host"}
    llms = {label: LLM(model, expert_placement=place, **options) for label, place in places.items()}
    for label, length in ("Computed in RAM", 8), ("Streamed", 80 if variant.interpreted else 2048):
        yield Result("experts", label, "in RAM", *_distance(llms, length))
    for llm in llms.values():
        for sequences in (1,) if variant.interpreted else (1, 16):
            generate(llm, prompts_of(*[2] * sequences), 3, logprobs=None)
    yield Turn()
    token_seconds = {}
    for row in rows:
        for label, llm in llms.items():
            speed = statistics.median(tokens_per_second(llm, row, steps) for _ in range(_ROUNDS))
            token_seconds.setdefault(label, 1 / speed)  # the first row's
            yield Result("experts", f"{row.name}, tokens/s", label, f"{speed:,.0f}")
    kernel, layers = _kernel_seconds(llms["in RAM"]), llms["in RAM"].plan.host_expert_layers
    # The card's own time for the experts is in neither figure, so the true cost of the trip is that much higher.
    trip = (token_seconds["in RAM"] - token_seconds["on the card"]) / layers - kernel
    yield Result("experts", "A layer in decode-1", "in RAM", f"kernel {kernel * 1e6:.0f} µs, the rest {trip * 1e6:.0f}")
