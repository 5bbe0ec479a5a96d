"""Rendering a chat template as transformers does, with limits: a template arrives with a model and is not trusted."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sized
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

MAX_TEMPLATE_CHARACTERS = 1 << 18
MAX_CHARACTERS = 1 << 24  # of the prompt, and of any value on the way
MAX_TOTAL_CHARACTERS = 1 << 29  # of all values together
MAX_STEPS = 1 << 21
MAX_CPU_SECONDS = 10
_MAX_INTEGER_BITS = 256

# Calls that can return far more than they are given: as much as a number asks for, or one argument per item of another.
_WIDENING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson", "to_bytes"}
_REPEATING = {"replace", "join", "indent", "wordwrap", "tojson", "translate"}
_FORMATTING = {"format", "format_map", "%", "strftime_now"}
_WIDTH = re.compile(r"%(?:\([^)]*+\))?[-+ #_^]*+([\d.*]++)|\{[^{}:]*+:([^}]*+)")


class Refusal(InputError):
    """The template itself called `raise_exception`."""


class _Budget:
    def __init__(self) -> None:
        self.steps = self.characters = 0
        self.deadline = time.thread_time() + MAX_CPU_SECONDS

    def step(self, count: int = 1) -> None:
        self.steps += count
        if self.steps > MAX_STEPS or time.thread_time() > self.deadline:
            raise _over(f"{MAX_STEPS:,} steps or {MAX_CPU_SECONDS} s")

    def allow(self, size: int) -> None:
        if size > MAX_CHARACTERS:
            raise _over(f"{MAX_CHARACTERS:,} characters")

    def measure(self, value: Any) -> tuple[int, int]:
        """The characters and the items in `value`, counting a shared part each time it occurs."""
        if isinstance(value, str):
            return len(value), 1
        characters, items, pending = 0, 0, [value]
        while pending:
            item = pending.pop()
            if isinstance(item, Namespace):
                item = item._Namespace__attrs
            if isinstance(item, str | bytes):
                characters += len(item)
            elif isinstance(item, Mapping | list | tuple | set | MappingView):
                self.step(len(item) // 8 + 1)
                items += len(item)
                pending += [*item, *item.values()] if isinstance(item, Mapping) else item  # type: ignore[arg-type]
            elif isinstance(item, int) and item.bit_length() > _MAX_INTEGER_BITS:
                raise _over(f"{_MAX_INTEGER_BITS} bits in a number")
        return characters + items, items

    def charge(self, value: Any) -> Any:
        self.step()
        size, _ = self.measure(value)
        self.allow(size)
        self.characters += size
        if self.characters > MAX_TOTAL_CHARACTERS:
            raise _over(f"{MAX_TOTAL_CHARACTERS:,} characters of intermediate text")
        return value

    def foresee(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Refuses a call whose result would be too large to build at all."""
        if name in _FORMATTING and isinstance(subject, str):
            widths = " ".join(old + new for old, new in _WIDTH.findall(subject))
            if re.search(r"\d{4}|[*{]", widths):
                raise _over("999 characters, written as a number, in a field's width")
            self.allow((subject.count("%") + subject.count("{")) * (self.measure(arguments)[0] + 999 * bool(widths)))
        if name not in _WIDENING and name not in _REPEATING:
            return
        numbers = [abs(argument) for argument in arguments if isinstance(argument, int) and name in _WIDENING]
        texts = [argument for argument in arguments if not isinstance(argument, int)]
        if name == "replace" and isinstance(subject, str) and texts and isinstance(texts[0], str):
            repeats, texts = subject.count(texts[0]), texts[1:]
        elif name == "join":
            repeats = len(subject) if isinstance(subject, Sized) else 1
        elif name in ("indent", "expandtabs", "tojson"):
            lines = subject.count("\n") + subject.count("\t") if isinstance(subject, str) else 0
            repeats = lines + 8 * self.measure(subject)[1]
        else:
            repeats = self.measure(subject)[0] if name in _REPEATING else 1
        self.allow(repeats * (sum(numbers) + sum(self.measure(text)[0] for text in texts if text is not None)))


_budget: ContextVar[_Budget] = ContextVar("budget")


def _over(limit: str) -> InputError:
    return InputError(f"the chat template passed its limit of {limit}; shorten the messages or use another template")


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
        builds = isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple)
        slices = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        if (builds or slices) and getattr(node, "ctx", "load") == "load":
            return self._through("_charge", node)
        return node

    def _through(self, name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno, environment=node.environment)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.foresee(operator, left, [right])
        if operator == "**" and isinstance(right, int) and abs(right) > _MAX_INTEGER_BITS:
            raise _over(f"{_MAX_INTEGER_BITS} bits in a number")
        for sequence, count in ((left, right), (right, left)):
            if operator == "*" and isinstance(sequence, Sized) and isinstance(count, int):
                budget.allow(len(sequence) * count)
        return budget.charge(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        budget, name = _budget.get(), getattr(function, "__name__", "")
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        if name in ("join", "strftime_now") and args:
            args = (list(args[0]) if isinstance(args[0], Iterator) else args[0], *args[1:])
            budget.foresee(name, args[0], [subject])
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
        subject = list(subject) if name == "join" and isinstance(subject, Iterator) else subject
        budget.foresee(name, subject, [*rest, *kwargs.values()])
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
    filters = {**environment.filters, "tojson": _tojson}
    environment.filters = {name: _metered_filter(name, function) for name, function in filters.items()}
    environment.filters |= {"_each": _each, "_charge": _charge}
    del environment.filters["random"], environment.globals["lipsum"]  # a prompt is the same every time
    environment.globals["raise_exception"] = _raise_exception
    return environment


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise InputError(
                f"the chat template has {len(source):,} characters; the limit is {MAX_TEMPLATE_CHARACTERS:,}"
            )
        self.source = source
        _budget.set(_Budget())  # Jinja evaluates constant expressions while it compiles
        try:
            tree = _environment().parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            self._template = _environment().from_string(_Metering().visit(tree))
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError, ValueError) as error:
            where = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise InputError(f"the chat template is not valid Jinja{where}: {error!s:.200}") from None

    def render(self, variables: dict[str, Any]) -> str:
        _budget.set(_Budget())
        try:
            return self._template.render(variables)
        except InputError:
            raise
        except Exception as error:  # a template can provoke any of Python's errors
            raise InputError(
                f"the chat template failed on these messages ({type(error).__name__}: {error!s:.200}); "
                "check them and template_args against the model's card"
            ) from None


compile_template = lru_cache(maxsize=16)(Template)
