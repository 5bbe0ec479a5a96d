"""The three sets of GPU kernels that one card can run."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jaxinfer.backends.dispatch import Backend

_H100, _RTX_5060, _RTX_2070 = (90, 132), (120, 30), (75, 36)  # compute capability and cores


class Variant(NamedTuple):
    name: str  # "native", "consumer" or "mosaic"
    interpreted: bool

    def backend(self) -> "Backend":
        """Without the check on first use, which could put the reference in a kernel's place."""
        # Imported late: the supervisor names variants, and must outlive a JAX or a kernel that does not import.
        from jaxinfer.backends.dispatch import Backend, choose_backend
        from jaxinfer.pallas.tiles import tuning_for

        if self.interpreted:
            card = {"native": _H100, "consumer": _RTX_5060, "mosaic": _RTX_2070}[self.name]
            name = "interpret-mosaic" if self.name == "mosaic" else "interpret"
            return Backend(name, tuning=replace(tuning_for(*card), interpret=True))
        if self.name == "consumer":
            return Backend("gpu", tuning=tuning_for(*_RTX_5060))
        backend = choose_backend("mosaic" if self.name == "mosaic" else "gpu")
        return replace(backend, tuning=replace(backend.tuning, device=None))

    def as_users_get_it(self) -> "Backend | str":
        """For `LLM`: with the check on first use, and without starting JAX before `LLM` has sized its memory."""
        if self.interpreted or self.name == "consumer":
            return self.backend()
        return "mosaic" if self.name == "mosaic" else "gpu"
