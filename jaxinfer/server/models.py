"""The names that a request may give as its `model`, and what each stands for."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.protocol.fields import Json
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.server.guards import Refusal
from jaxinfer.server.settings import Settings


@dataclass(frozen=True)
class Model:
    name: str  # in replies and metrics
    defaults: SamplingParams
    template_args: Mapping[str, Any]
    pooling: str | None


class Models:
    def __init__(self, settings: Settings, context: int, adapter_names: tuple[str, ...] = ()) -> None:
        base = Model(settings.name, settings.defaults, settings.template_args, settings.pooling)
        adapted = (replace(base, name=name, defaults=replace(base.defaults, lora=name)) for name in adapter_names)
        self.all = [base, *adapted]
        self._facts = {"object": "model", "created": int(time.time()), "owned_by": "jaxinfer", "max_model_len": context}

    def choose(self, name: Any) -> Model:
        """Every route asks here. A lone model answers to any name, since programs come with some service's name set.

        Beside adapters that would hide a misspelt name.
        """
        found = next((model for model in self.all if model.name == name), None)
        if found is None and name and len(self.all) > 1:
            names = ", ".join(repr(model.name) for model in self.all)
            raise Refusal(404, f"there is no model named {name!r:.60}; choose among {names:.400}", "model_not_found")
        return found or self.all[0]

    def describe(self, model: Model) -> Json:
        return {"id": model.name, **self._facts} | ({"parent": self.all[0].name} if model.defaults.lora else {})
