"""From a model's header and the user's options to a memory plan. It allocates nothing and compiles nothing."""

from collections.abc import Mapping

from jaxinfer.backends.dispatch import Backend
from jaxinfer.config import ModelConfig
from jaxinfer.errors import CapacityError, UnsupportedError, warn_once
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.held import warn_of_widening
from jaxinfer.planner.advice import Refusal
from jaxinfer.planner.footprint import Footprint
from jaxinfer.planner.memory_plan import Plan
from jaxinfer.planner.options import Machine, Options, probe
from jaxinfer.planner.search import Planner

__all__ = ["Machine", "Options", "make_plan", "probe"]


def make_plan(
    config: ModelConfig,
    tensors: Mapping[str, TensorInfo],
    backend: Backend,
    options: Options,
    machine: Machine | None = None,
) -> Plan:
    """Plans for `machine`, by default this one, or refuses with the settings that would fit."""
    options = options.checked(config)
    machine = machine or probe(backend, options.memory)
    warn_of_widening(config, tensors, backend)
    footprint = Footprint(config, tensors, backend, machine.on_cpu, machine.devices)
    if options.expert_placement == "host" and not footprint.mixture:
        warn_once(f"expert_placement='host' is ignored: this {config.architecture} model has no experts")
    asks_for_host = options.kv_placement == "host" or (options.expert_placement == "host" and footprint.mixture)
    if machine.devices > 1 and (asks_for_host or options.device_layers not in (None, config.layers)):
        raise UnsupportedError(
            "a model that is split over several devices keeps nothing on the host; leave out device_layers, "
            "kv_placement='host' and expert_placement='host', or use them with devices=1"
        )
    plan = Planner(footprint, options, machine).plan()
    if plan is None:
        raise CapacityError(str(Refusal(config, tensors, backend, options, machine)))
    if options.max_batch and plan.max_batch < options.max_batch:
        warn_once(f"max_batch={options.max_batch} is lowered to {plan.max_batch} to leave the cache its memory")
    return plan
