"""The names that a request may give as its `model`, and what each stands for."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxinfer.protocol.fields import Json
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.server.settings import Settings


@dataclass(frozen=True)
class Model:
    name: str  # in replies and metrics
    defaults: SamplingParams
    template_args: Mapping[str, Any]
    pooling: str | None


class Models:
    def __init__(self, settings: Settings, context: int) -> None:
        self.all = [Model(settings.name, settings.defaults, settings.template_args, settings.pooling)]
        self._facts = {"object": "model", "created": int(time.time()), "owned_by": "jaxinfer", "max_model_len": context}

    def choose(self, name: Any) -> Model:
        """Every route asks here. An unknown name gets the first, since programs come with some service's name set."""
        return next((model for model in self.all if model.name == name), self.all[0])

    def describe(self, model: Model) -> Json:
        return {"id": model.name, **self._facts}
