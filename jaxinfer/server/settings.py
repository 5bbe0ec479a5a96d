"""What the person who starts a server decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from jaxinfer.errors import InputError
from jaxinfer.sampling_params import SamplingParams


@dataclass(frozen=True)
class Settings:
    name: str  # of the model, in replies
    defaults: SamplingParams = field(default_factory=SamplingParams)
    template_args: Mapping[str, Any] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # web pages that may call the server
    max_body_bytes: int = 8 << 20
    max_queue: int = 256  # sequences that may wait, beyond those that run
    pooling: str | None = None  # for embeddings; None: the model's own

    def __post_init__(self) -> None:
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise InputError("the API key is empty or has spaces around it; give a real key, or none")
        object.__setattr__(self, "origins", tuple(map(_origin, self.origins)))


def _origin(given: str) -> str:
    """In the form that browsers send."""
    origin = given.strip().lower().removesuffix("/")
    try:
        parts = urlsplit(origin)
        if origin == "*" or (parts.netloc and origin == f"{parts.scheme}://{parts.netloc}"):
            return origin
    except ValueError:
        pass
    raise InputError(f"{given!r:.80} is not an origin; write it like http://localhost:3000, or * for every page")
