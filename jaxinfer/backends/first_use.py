"""Before a Pallas kernel first runs on a real device, it must agree with the reference on a small case."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import jax

from jaxinfer.backends import device_records, expert_cases, float_cases, kernel_cases
from jaxinfer.backends.kernels import FLOAT32_LIMIT, REFERENCE, Kernels
from jaxinfer.cache.pool import PagePool
from jaxinfer.config import CacheFormat
from jaxinfer.errors import UnsupportedError, warn_once
from jaxinfer.formulas import ExpertWeights, Gate, Routing
from jaxinfer.quant.array import StackedWeight
from jaxinfer.quant.formats import Q8_0, Format

# These end the process's use of the card, so the next process must not run the check again.
_FATAL = "CUDA_ERROR_ILLEGAL", "CUDA_ERROR_MISALIGNED", "CUDA_ERROR_LAUNCH_FAILED"
_SLOWER = "so the XLA reference runs in its place, which is many times slower"
_GATED = {Gate.NONE: "", Gate.SILU: "gated ", Gate.GELU: "GELU-gated ", Gate.CLAMPED: "clamped "}
_lost_devices: set[str] = set()  # every later check on one of these would fail too, and blame a sound kernel


class DeviceTuning(Protocol):
    """How kernels are cut for a device. It is hashable, and its `repr` names the verdicts."""

    @property
    def device(self) -> str | None:
        """From `device_records.describe`; None when interpreting or compiling for absent hardware."""

    def __hash__(self) -> int: ...


class Outcome(NamedTuple):
    error: float  # as a share of what is allowed: NaN or more than 1 is a failure
    same_bits: bool  # in a small batch as in a large one

    @property
    def passed(self) -> bool:
        return self.error <= 1


def check_matmul(kernels: Kernels, format: Format, gated: Gate = Gate.NONE) -> Outcome:
    error, same_bits = kernel_cases.compare_matmul(format, kernels, gated)
    return Outcome(error / kernels.tolerance(format) / (3 if gated else 1), same_bits)  # three products' errors add up


def check_experts(kernels: Kernels, format: Format, gate: Gate) -> Outcome:
    error, same_bits = expert_cases.compare_experts(format, kernels, gate)
    return Outcome(error / kernels.tolerance(format) / expert_cases.PRODUCTS, same_bits)


def check_attention(kernels: Kernels, format: CacheFormat, group: int, dim: int) -> Outcome:
    error, same_bits = kernel_cases.compare_attention(format, group, dim, kernels)
    return Outcome(error / kernels.tolerance(format), same_bits)


def check_float_op(kernels: Kernels, name: str, *sizes: int) -> Outcome:
    error, same_bits = float_cases.COMPARISONS[name](kernels, *sizes)
    return Outcome(error / FLOAT32_LIMIT, same_bits)


def _judge(check: Callable[[], Outcome]) -> dict[str, Any]:
    try:
        # In a thread of its own, the case runs now and is not swept into whatever the caller is tracing.
        with ThreadPoolExecutor(1) as thread:
            outcome = thread.submit(jax.enable_x64(False)(check)).result()
    except Exception as error:  # a compiler can fail in any way
        fault = f"does not run ({type(error).__name__}: {str(error).strip()[:300]})"
        return {"fault": fault, "lasting": any(name in str(error) for name in _FATAL), "raised": True}
    fault = f"disagrees with the reference ({outcome.error:.3g} times the allowed error)"
    return {"fault": None if outcome.passed else fault, "lasting": True, "same_bits": outcome.same_bits}


@cache
def is_trusted(kernel: str, check: Callable[..., Outcome], case: tuple[Any, ...], tuning: DeviceTuning) -> bool:
    """Runs `check(*case)` once. The next process retries a failure to run: memory may have been short."""
    if tuning.device is None:
        return True
    verdict = device_records.read(kernel, tuning)
    if verdict is None or "fault" not in verdict:
        if tuning.device in _lost_devices:
            raise UnsupportedError(f"a kernel has ended this process's use of the {tuning.device}; start it again")
        verdict = _judge(partial(check, *case))
        if verdict["lasting"]:
            device_records.write(verdict, kernel, tuning)
        if verdict["lasting"] and verdict.get("raised"):
            _lost_devices.add(tuning.device)
            raise UnsupportedError(
                f"On the {tuning.device}, the {kernel} {verdict['fault']}, which ends this process's use of the card. "
                "Start it again, and the XLA reference will run in that kernel's place"
            )
    if verdict["fault"]:
        warn_once(f"On the {tuning.device}, the {kernel} {verdict['fault']}, {_SLOWER}")
    elif not verdict.get("same_bits"):
        warn_once(f"On the {tuning.device}, results of the {kernel} depend on the batch in their last bits")
    return not verdict["fault"]


class _Guard:
    """Sends each call to a back end's kernel if that takes the call and is trusted, and else to the reference."""

    def __init__(self, kernels: Kernels, tuning: DeviceTuning) -> None:
        self.kernels, self.tuning = kernels, tuning

    def _multiplies(self, format: Format, gated: Gate = Gate.NONE) -> bool:
        if format not in self.kernels.formats:
            warn_once(f"This back end has no {format.name} matmul kernel, {_SLOWER}")
            return False
        kernel = f"{_GATED[gated]}{format.name} matmul kernel"
        return is_trusted(kernel, check_matmul, (self.kernels, format, gated), self.tuning)

    def _takes(self, *weights: StackedWeight, gated: Gate = Gate.NONE) -> bool:
        return all(self._multiplies(bank.format, gated) for weight in weights for bank in weight.banks)

    def _fed(self, feeds: StackedWeight | None) -> StackedWeight | None:
        """The reference could not read what one kernel prepares for the next."""
        return feeds if feeds is not None and self._takes(feeds) else None

    def linear(self, x: Any, weights: tuple[StackedWeight, ...], *rest: Any, feeds: Any = None) -> tuple[Any, ...]:
        if self._takes(*weights, gated=rest[-1]):
            return self.kernels.linear(x, weights, *rest, feeds=self._fed(feeds))
        return REFERENCE.linear(x, weights, *rest)

    def rms_norm(self, *arguments: Any) -> jax.Array:
        """The matmul's check covers this kernel's code too, since it normalizes its input."""
        return (self.kernels if self._multiplies(Q8_0) else REFERENCE).rms_norm(*arguments)

    def attention(
        self, q: jax.Array, new: Any, pool: PagePool, batch: Any, *rest: Any, angles: Any = None, feeds: Any = None
    ) -> Any:
        group, dim = q.shape[1] // pool.kv_heads, pool.head_dim
        kernel = f"{pool.format.name} attention kernel for groups of {group} heads of size {dim}"
        if limit := self.kernels.attention_limit(q, pool, batch):
            warn_once(f"The {self.kernels.layout.upper()} attention kernel {limit}, {_SLOWER}")
        elif is_trusted(kernel, check_attention, (self.kernels, pool.format, group, dim), self.tuning):
            return self.kernels.attention(q, new, pool, batch, *rest, angles=angles, feeds=self._fed(feeds))
        return REFERENCE.attention(q, new, pool, batch, *rest, angles=angles)

    def experts(self, x: jax.Array, routing: Routing, weights: ExpertWeights, *rest: Any) -> jax.Array:
        gate, formats = rest[-1], dict.fromkeys(bank.format for weight in weights for bank in weight.banks)
        trusted = all(
            is_trusted(f"{_GATED[gate]}{f.name} experts kernel", check_experts, (self.kernels, f, gate), self.tuning)
            for f in formats
        )
        return (self.kernels if trusted else REFERENCE).experts(x, routing, weights, *rest)

    def float_op(self, name: str, *arguments: Any) -> Any:
        """One of `float_cases.COMPARISONS`."""
        sizes = float_cases.sizes(name, arguments)
        kernel = f"{name} kernel" + (f" of size {' by '.join(map(str, sizes))}" if sizes else "")
        trusted = is_trusted(kernel, check_float_op, (self.kernels, name, *sizes), self.tuning)
        return getattr(self.kernels if trusted else REFERENCE, name)(*arguments)


def guarded(kernels: Kernels, tuning: DeviceTuning) -> dict[str, Callable[..., Any]]:
    """The ops that a back end has Pallas kernels for, each behind its limits and its check."""
    guard = _Guard(kernels, tuning)
    ops = {name: getattr(guard, name) for name in ("linear", "attention", "rms_norm", "experts")}
    ops |= {name: partial(guard.float_op, name) for name in float_cases.COMPARISONS}
    return {name: op for name, op in ops.items() if getattr(kernels, name) is not getattr(REFERENCE, name)}


def with_warnings(kernels: Kernels, tuning: DeviceTuning) -> Kernels:
    """Says so when a real device takes the reference's delta rule, experts or adapters. XLA does well at the rest."""

    def slow(name: str, *arguments: Any) -> Any:
        warn_once(f"On the {tuning.device}, this back end has no {name} kernel, {_SLOWER}")
        return getattr(REFERENCE, name)(*arguments)

    matter = "gated_delta", "experts", "add_low_rank"
    missing = [name for name in matter if getattr(kernels, name) is getattr(REFERENCE, name)]
    ops: dict[str, Any] = {name: partial(slow, name) for name in missing}
    return kernels if tuning.device is None else kernels._replace(**ops)
