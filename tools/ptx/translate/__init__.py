"""Translates each PTX instruction to one C++ statement, which executes it for a whole warp.

A statement names its operands by position only, so all kernels share it, and it is compiled once.
"""

from enum import IntEnum

from tools.ptx.parser import Instruction, UnknownInstruction
from tools.ptx.translate import arithmetic, collective, memory
from tools.ptx.translate.opcode import Opcode, Translation

_TRANSLATORS = arithmetic.TRANSLATORS | collective.TRANSLATORS | memory.TRANSLATORS


class Flow(IntEnum):
    """As in runtime/machine.h."""

    NEXT = 0
    CONVERGE = 1  # the warp's lanes wait for each other
    BRANCH = 2
    BARRIER = 3
    EXIT = 4


def _translate(opcode: Opcode, instruction: Instruction) -> tuple[Flow, Translation]:
    flow = Flow.CONVERGE if opcode.take("sync") else Flow.NEXT
    opcode.take("aligned")
    match opcode.name:
        case "bra" | "ret" | "exit":
            opcode.take("uni")
            return Flow.BRANCH if opcode.name == "bra" else Flow.EXIT, memory.NOTHING
        case "trap":
            return flow, Translation('fault("trap")', [], [])
        case "bar" if opcode.take("warp"):
            return flow, memory.NOTHING
        case "bar" | "barrier":
            opcode.take("cta")
            if len(instruction.operands) == 1:
                return Flow.BARRIER, memory.NOTHING
            check = 'if (step[0]->lane[0] != step[1]->lane[0]) fault("unknown instruction: a barrier for some warps")'
            return Flow.BARRIER, Translation(check, [], [instruction.operands[1], "%threads"])
    return flow, _TRANSLATORS[opcode.name](opcode, instruction.operands)


def translate(instruction: Instruction) -> tuple[Flow, Translation]:
    opcode = Opcode(instruction.opcode)
    try:
        translated = _translate(opcode, instruction)
        if opcode.modifiers:
            raise ValueError(f"the modifier .{opcode.modifiers[0]}")
    except (LookupError, ValueError) as error:
        raise UnknownInstruction(
            f"unknown instruction `{instruction.opcode}` in line {instruction.line} ({error}); "
            "add it in tools/ptx/translate"
        ) from None
    return translated
