"""`jaxinfer serve`: OpenAI's and Anthropic's APIs."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from jaxinfer.cli.options import ModelArgument, ModelFlags, PrefixFlags, PromptFlags, SamplingFlags
from jaxinfer.errors import CapacityError, InputError, UnsupportedError, warn_once
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.server.settings import Settings

if TYPE_CHECKING:
    from jaxinfer.engine.requests import Prompts
    from jaxinfer.llm import LLM


def serve(
    model: ModelArgument,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    alias: Annotated[str | None, Option(help="The model's name in replies.")] = None,
    api_key: Annotated[str | None, Option(envvar="JAXINFER_API_KEY", help="Demand this key from clients.")] = None,
    allow_origin: Annotated[list[str] | None, Option(help="Let pages from this origin call. Repeatable.")] = None,
    max_queue: Annotated[int, Option(min=0, help="Most sequences that wait for the batch.")] = Settings.max_queue,
    max_body_mib: Annotated[int, Option(min=1, help="Largest request, in MiB.")] = Settings.max_body_bytes >> 20,
    drain_seconds: Annotated[int, Option(min=0, max=86400, help="Time for requests to end after SIGTERM.")] = 5,
    thinking: Annotated[bool | None, Option(help="Let a reasoning model think first. Default: its own.")] = None,
    template_args: Annotated[str | None, Option(help="JSON of variables for the chat template.")] = None,
    pooling: Annotated[str | None, Option(help="For embeddings: mean or last. Default: the model's own.")] = None,
    *,
    sampling: SamplingFlags,
    loading: ModelFlags,
    prefixes: PrefixFlags,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. Sampling and template flags are defaults, which requests may override."""

    sampling.refuse_logprobs("a request asks for them")
    if sampling.use_lora is not None:
        raise InputError("--use-lora does not apply here; a request gives the adapter's name as its model")
    prefixes.check(loading)
    settings = Settings(
        name=alias or (Path(model).resolve().name if Path(model).exists() else model),
        defaults=sampling.params(),
        template_args=PromptFlags(thinking=thinking, template_args=template_args).arguments(),
        api_key=api_key,
        origins=tuple(allow_origin or ()),
        max_body_bytes=max_body_mib << 20,
        max_queue=max_queue,
        pooling=pooling,
    )
    if isinstance(adapters := loading.given().get("lora"), dict) and settings.name in adapters:
        raise InputError(f"an adapter has the base model's name, {settings.name!r}; change it, or set --alias")
    try:
        from jaxinfer.server import listener
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"the server needs {error.name}; in jaxinfer's checkout, run `pip install '.[server]'`"
        ) from None

    with listener.bind(host, port) as socket:
        if api_key is None and not listener.is_loopback(socket):
            warn_once(f"anyone who can reach {host} can use this server; set --api-key or JAXINFER_API_KEY")
        from jaxinfer.llm import LLM
        from jaxinfer.server.app import build_app

        with LLM(model, **loading.given()) as llm:
            _warm_up(llm, settings)
            prefixes.load(llm)
            _log_to_stderr()
            socket.listen()
            print(f"serving {settings.name} at {listener.base_url(socket)}", file=sys.stderr, flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                listener.Server(build_app(llm.engine, settings), drain_seconds).run([socket])


def _warm_up(llm: "LLM", settings: Settings) -> None:
    """Compiles what the model is made for, before the first request."""
    prompts = llm.engine.prompts
    own_pooling = prompts.retrieval and prompts.retrieval.pooling.mode
    if own_pooling or settings.pooling is not None:  # reranking runs the same program
        llm.embed([0], pooling="last" if settings.pooling is None else settings.pooling)
    if not own_pooling:
        _check_defaults(prompts, settings)
        llm.generate([0], SamplingParams(max_tokens=3, ignore_eos=True))


def _check_defaults(prompts: "Prompts", settings: Settings) -> None:
    """A default that this model cannot follow would fail every request."""
    if prompts.template.available or settings.template_args:
        with contextlib.suppress(CapacityError):  # a context too small for a chat still serves completions
            prompts.chat([{"role": "user", "content": "Hi"}], settings.defaults, None, settings.template_args)
    else:
        prompts.completion([0], settings.defaults)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for name, level in (("jaxinfer.server", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False
