"""Before a Pallas kernel first runs on a real device, it must agree with the reference on a small case."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import jax

from jaxinfer.backends import device_records
from jaxinfer.errors import UnsupportedError, warn_once

# These end the process's use of the card, so the next process must not run the check again.
_FATAL = "CUDA_ERROR_ILLEGAL", "CUDA_ERROR_MISALIGNED", "CUDA_ERROR_LAUNCH_FAILED"
SLOWER = "so the XLA reference runs in its place, which is many times slower"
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
    """Runs `check(*case, tuning)` once. The next process retries a failure to run: memory may have been short."""
    if tuning.device is None:
        return True
    verdict = device_records.read(kernel, tuning)
    if verdict is None or "fault" not in verdict:
        if tuning.device in _lost_devices:
            raise UnsupportedError(f"a kernel has ended this process's use of the {tuning.device}; start it again")
        verdict = _judge(partial(check, *case, tuning))
        if verdict["lasting"]:
            device_records.write(verdict, kernel, tuning)
        if verdict["lasting"] and verdict.get("raised"):
            _lost_devices.add(tuning.device)
            raise UnsupportedError(
                f"On the {tuning.device}, the {kernel} {verdict['fault']}, which ends this process's use of the card. "
                "Start it again, and the XLA reference will run in that kernel's place"
            )
    if verdict["fault"]:
        warn_once(f"On the {tuning.device}, the {kernel} {verdict['fault']}, {SLOWER}")
    elif not verdict.get("same_bits"):
        warn_once(f"On the {tuning.device}, results of the {kernel} depend on the batch in their last bits")
    return not verdict["fault"]
