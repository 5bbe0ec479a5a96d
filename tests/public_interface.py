"""Lists the names, arguments, flags and routes that programs may rely on.

    PYTHONPATH=CHECKOUT python tests/public_interface.py MODEL_FOLDER > tests/data/interface/VERSION.json

describes the jaxinfer in CHECKOUT, so a release's list comes from that release's own code and manual.
"""

import inspect
import json
import re
import sys
from pathlib import Path

import typer

import jaxinfer
from jaxinfer import cli
from jaxinfer.server.app import build_app
from jaxinfer.server.settings import Settings

# The manual has these words in another sense, or on its pages about internals.
INTERNAL = {"model.backend", "model.forward", "model.output", "model.block.backend", "model.block.config"}
INTERNAL |= {"ops.RaggedBatch.positions", "llm.tokenizer.name", "llm.tokenizer.vocabulary"}


def public_objects(llm, folder):
    """What users import, and what they get from it."""
    model = jaxinfer.load_model(folder, progress=False)
    objects = {name: getattr(jaxinfer, name) for name in jaxinfer.__all__ if name != "ops"}
    objects |= {f"ops.{name}": getattr(jaxinfer.ops, name) for name in jaxinfer.ops.__all__}
    objects |= {"llm": llm, "llm.plan": llm.plan, "llm.tokenizer": llm.tokenizer}
    return objects | {
        "model": model,
        "model.block": model.block,
        "model.config": model.config,
        "cache": model.init_cache(1, 64),
    }


def members(thing):
    """Its public attributes, without those that it has from Python or Flax."""
    kind = thing if isinstance(thing, type) else type(thing)
    inherited = {name for base in kind.__mro__ if not base.__module__.startswith("jaxinfer") for name in dir(base)}
    names = {*dir(thing), *getattr(thing, "__dataclass_fields__", ())} - inherited
    return {name for name in names if not name.startswith("_")}


def parameters(function):
    """Such as ["model", "*", "backend='auto'"]."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    keywords = [str(parameter) for parameter in bare if parameter.kind >= parameter.KEYWORD_ONLY]
    return [*(str(parameter) for parameter in bare if parameter.kind < parameter.KEYWORD_ONLY), "*", *keywords]


def flags():
    """Such as {"serve --port": "value, default 8000"}. An argument goes by its position."""
    root, found = typer.main.get_command(cli.app), {}
    for name, command in {"jaxinfer": root, **root.commands}.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for position, argument in enumerate(arguments, 1):
            found[f"{name} argument {position}"] = "required" if argument.required else "optional"
        for option in command.params:
            if option not in arguments and not option.hidden:
                takes = "switch" if option.is_flag else "values" if option.multiple else "value"
                default = "required" if option.required else f"default {option.default}"
                variable = f", or ${option.envvar}" if option.envvar else ""
                for flag in option.opts + option.secondary_opts:
                    found[f"{name} {flag}"] = f"{takes}, {default}{variable}"
    return found


def routes(llm):
    app = build_app(llm.engine, Settings("any"))
    return sorted(f"{method} {route.path}" for route in app.routes for method in route.methods)


def manual_words():
    """The words that the manual sets as code."""
    root = Path(jaxinfer.__file__).parents[1]
    text = "\n".join(page.read_text(encoding="utf-8") for page in [root / "README.md", *root.glob("docs/**/*.md")])
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]*`", text, re.DOTALL))))


def describe(llm, folder):
    """A member counts if the manual names it, or if it is a field of an exported dataclass."""
    documented, names = manual_words(), {}
    for name, thing in public_objects(llm, folder).items():
        is_class = isinstance(thing, type)
        if is_class and issubclass(thing, BaseException):
            names[name] = [base.__name__ for base in thing.__mro__[1:-2]]
            continue
        is_called = name == "model" or (callable(thing) and name.split(".")[0] != "model" and name != "Tokenizer")
        names[name] = parameters(thing) if is_called else None
        fields = getattr(thing, "__dataclass_fields__", ()) if is_class else ()
        for member in sorted(members(thing)):
            value = getattr(thing, member, None)
            if (member in documented or member in fields) and (is_class or not inspect.isfunction(thing)):
                names[f"{name}.{member}"] = parameters(value) if inspect.isroutine(value) else None
    names = {name: value for name, value in names.items() if name not in INTERNAL}
    return {"names": names, "flags": flags(), "routes": routes(llm)}


if __name__ == "__main__":
    with jaxinfer.LLM(sys.argv[1], progress=False) as loaded:
        described = describe(loaded, sys.argv[1])
    print(re.sub(r"\n {3,}|\n  (?=\])", "", json.dumps(described, indent=1)))  # a line for each name
