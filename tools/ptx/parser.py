"""Reads the text of a PTX module that has one kernel."""

import re
import struct
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class UnknownInstruction(Exception):
    """The PTX has something that the executor cannot execute faithfully."""


class Register(NamedTuple):
    name: str
    bits: int
    scope: int = 0  # inline assembly declares its own registers and labels, between braces


class Address(NamedTuple):
    base: "Register | str | int"
    offset: int


# A str is a symbol, a label or a special register. An int holds a constant's bits. A list was `{a, b}` or `a|b`.
Operand = Register | Address | str | int | list["Operand"]


class Instruction(NamedTuple):
    opcode: str
    operands: list[Operand]
    guard: Register | None
    guard_is_negated: bool
    line: int


class Variable(NamedTuple):
    space: str
    alignment: int
    size: int  # 0 for the dynamic shared memory
    data: bytes


@dataclass
class Kernel:
    name: str
    parameters: list[str]
    code: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)


_IGNORED = re.compile(r'//.*|^[ \t]*\.(?:loc|file)\b.*|\.pragma\s+".*?";', re.MULTILINE)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\((.*?)\)[^{]*", re.DOTALL)
_VARIABLE = re.compile(
    r"\.(shared|local|global|const)\s+\.align\s+(\d+)\s+\.[busf](\d+)\s+([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*\{(.*?)\})?\s*;",
    re.DOTALL,
)
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+\s*:(?!:)|[^;]*;)")
_INSTRUCTION = re.compile(r"(?:@\s*(!?)([\w%$]+)\s+)?([a-z][\w.:]*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,]+")

Names = ChainMap[str, Register | str]


def _constant(text: str) -> int:
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    if "." in text:
        return int.from_bytes(struct.pack("<f", float(text)), "little")
    return int(text.rstrip("U"), 0)


def _operand(text: str, names: Names) -> Operand:
    if text[0] == "{" or "|" in text:
        return [_operand(part, names) for part in re.split("[,|]", text.strip("{}"))]
    if text[0] == "[":
        name, *offsets = text[1:-1].split("+")
        base = _operand(name, names)
        assert isinstance(base, Register | str | int)
        return Address(base, sum(map(_constant, offsets)))
    if text[0] in "-0123456789":
        return _constant(text)
    if "+" in text:
        return _operand(f"[{text}]", names)
    return names.get(text, text)


def _declared_registers(declaration: str, scope: int) -> Iterator[Register]:
    kind, listed = declaration.removeprefix(".reg").split(maxsplit=1)
    bits = {".pred": 1, ".f16x2": 32, ".bf16x2": 32}.get(kind) or int(re.sub(r"\D", "", kind))
    for name, count in re.findall(r"([\w%$]+)(?:<(\d+)>)?", listed):
        for number in range(int(count)) if count else [""]:
            yield Register(f"{name}{number}", bits, scope)


def _statements(text: str, at: int) -> Iterator[tuple[str, int]]:
    """The braces, labels and statements from the brace at `at` to its partner, with their line numbers."""
    line, counted, depth = 1, 0, 0
    while match := _STATEMENT.match(text, at):
        line, counted, at = line + text.count("\n", counted, match.start(1)), match.start(1), match.end()
        yield match[1], line
        depth += (match[1] == "{") - (match[1] == "}")
        if depth == 0:
            return
    raise UnknownInstruction("the kernel's body does not end")


def _instruction(statement: str, line: int, names: Names) -> Instruction:
    match = _INSTRUCTION.fullmatch(statement)
    guard = names.get(match[2]) if match and match[2] else None
    if not match or (match[2] and not isinstance(guard, Register)):
        raise UnknownInstruction(f"unknown instruction `{statement}` in line {line}")
    assert not isinstance(guard, str)
    operands = [_operand(part, names) for part in _OPERAND.findall("".join(match[4].split()))]
    return Instruction(match[3], operands, guard, bool(match[1]), line)


def parse(ptx: str) -> Kernel:
    text = _IGNORED.sub("", ptx)
    entries = list(_ENTRY.finditer(text))
    if len(entries) != 1:
        raise UnknownInstruction(f"the module has {len(entries)} kernels, not one")
    kernel = Kernel(entries[0][1], [declaration.split()[-1] for declaration in entries[0][2].split(",")])
    for space, alignment, bits, name, count, values in _VARIABLE.findall(text):
        width = int(bits) // 8
        data = b"".join((_constant(x) % 256**width).to_bytes(width, "little") for x in re.findall(r"[^,\s]+", values))
        size = 0 if f"{name}[]" in text else width * int(count or 1)
        kernel.variables[name] = Variable(space, int(alignment), size, data)

    # A branch may precede its label, so instructions are read once all names are known.
    names: Names = ChainMap()
    found: list[tuple[str, int, Names]] = []
    for number, (statement, line) in enumerate(_statements(text, entries[0].end())):
        if statement in "{}":
            names = names.new_child() if statement == "{" else names.parents
        elif statement.endswith(":"):
            label = statement[:-1].strip()
            names[label] = f"{label}#{number}"
            kernel.labels[f"{label}#{number}"] = len(found)
        elif statement.startswith(".reg"):
            names.update({register.name: register for register in _declared_registers(statement[:-1], number)})
        elif statement != ";" and not _VARIABLE.fullmatch(statement):
            found.append((statement[:-1], line, names))
    kernel.code = [_instruction(*parts) for parts in found]
    return kernel
