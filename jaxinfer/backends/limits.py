"""The CPU's measured limits, for code that may not import `cpu`."""

from jaxinfer.cpu.limits import measure

__all__ = ["measure"]
