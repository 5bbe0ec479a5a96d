"""Rendering a chat template as transformers does, with limits: a template arrives with a model and is not trusted."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from jaxinfer.errors import InputError
from jaxinfer.text.chat.budget import Budget

MAX_TEMPLATE_CHARACTERS = 1 << 18
# A prompt is the same every time, and filters for web pages are slow on large texts and of no use here.
_REMOVED_FILTERS = ("random", "urlize", "striptags", "wordwrap", "pprint")

_budget: ContextVar[Budget] = ContextVar("budget")


class Failure(InputError):
    """The template cannot render these messages, and might render others."""


class Refusal(Failure):
    """The template itself called `raise_exception`."""


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents can grow after it was measured


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Metering(NodeTransformer):
    """Sends loops, and the expressions that build values without a call, through the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("_each", node.iter)
        elif isinstance(node, nodes.Concat):
            return self._through("_concatenate", nodes.List(node.nodes, lineno=node.lineno))
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return self._through("_charge_slice", node)
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "load") == "load":
            return self._through("_charge", node)
        return node

    def _through(self, name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno, environment=node.environment)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.foresee(operator, left, [right])
        return budget.charge(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        budget, name = _budget.get(), getattr(function, "__name__", "")
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        if name in ("join", "strftime_now") and args:
            args = (list(args[0]) if isinstance(args[0], Iterator) else args[0], *args[1:])
            budget.foresee(name, args[0], [subject or ""])
        else:
            budget.foresee(name, subject, [*args, *given])
        return budget.charge(super().call(context, function, *args, **kwargs))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:  # type: ignore[override]
        budget, kept, size = _budget.get(), [], 0
        for piece in pieces:
            size += len(piece)
            budget.allow(size)
            kept.append(piece)
        return budget.charge("".join(kept))


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja hands some filters its context first

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        budget, subject, rest = _budget.get(), args[first], args[first + 1 :]
        subject = list(subject) if name in ("join", "sum", "tojson") and isinstance(subject, Iterator) else subject
        budget.foresee("%" if name == "format" else name, subject, [*rest, *kwargs.values()])
        result = function(*args[:first], subject, *rest, **kwargs)
        return _each(result) if isinstance(result, Iterator) else budget.charge(result)

    return metered


def _each(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.step()
        yield item


def _charge(value: Any) -> Any:
    return _budget.get().charge(value)


def _charge_slice(value: Any) -> Any:
    _budget.get().spend(len(value))  # a slice holds nothing that was not measured before
    return value


def _concatenate(values: list[Any]) -> str:
    return "".join(map(str, _charge(values)))


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own, it keeps the order of keys and escapes neither HTML nor non-ASCII text."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: Any) -> None:
    raise Refusal(f"{message!s:.500}")


@lru_cache(maxsize=1)
def _environment() -> _Environment:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation], optimized=False, finalize=_charge
    )
    filters = {name: function for name, function in environment.filters.items() if name not in _REMOVED_FILTERS}
    filters["tojson"] = _tojson
    environment.filters = {name: _metered_filter(name, function) for name, function in filters.items()}
    environment.filters |= {meter.__name__: meter for meter in (_each, _charge, _charge_slice, _concatenate)}
    del environment.globals["lipsum"]
    environment.globals |= {"raise_exception": _raise_exception, "namespace": _Namespace}
    return environment


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise InputError(
                f"the chat template has {len(source):,} characters; the limit is {MAX_TEMPLATE_CHARACTERS:,}"
            )
        self.source = source
        _budget.set(Budget())  # Jinja evaluates constant expressions while it compiles
        try:
            tree = _environment().parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            self._template = _environment().from_string(_Metering().visit(tree))
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError, ValueError) as error:
            where = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise InputError(f"the chat template is not valid Jinja{where}: {error!s:.200}") from None

    def render(self, variables: dict[str, Any]) -> str:
        _budget.set(Budget())
        try:
            return self._template.render(variables)
        except InputError:
            raise
        except Exception as error:  # a template can provoke any of Python's errors
            raise Failure(
                f"the chat template failed on these messages ({type(error).__name__}: {error!s:.200}); "
                "check them and template_args against the model's card"
            ) from None


compile_template = lru_cache(maxsize=16)(Template)
