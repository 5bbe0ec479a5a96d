"""Instructions in which a warp's lanes exchange values."""

import re

from tools.ptx.parser import Operand
from tools.ptx.translate.opcode import DISCARD, TYPES, Opcode, Translation, listed, single

_REDUCTIONS = {"add": "a + b", "min": "a < b ? a : b", "max": "a > b ? a : b", "and": "a & b", "or": "a | b"}
_REDUCTIONS["xor"] = "a ^ b"
_VOTES = {"all": "ayes == voters", "any": "ayes != 0", "uni": "ayes == 0 || ayes == voters", "ballot": "ayes"}
_MATRIX_TYPES = {
    "f16": "F16x2",
    "bf16": "BF16x2",
    "s8": "SmallIntegers<s8, 8>",
    "u8": "SmallIntegers<u8, 8>",
    **{type: TYPES[type] for type in ("s4", "u4", "tf32", "f32", "s32")},
}
_MATRIX_SHAPES = "m8n8k16", "m8n8k32", "m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32", "m16n8k64"


def shuffle(opcode: Opcode, operands: list[Operand]) -> Translation:
    mode = opcode.take("up", "down", "bfly", "idx") or "idx"
    return Translation(f"shuffle<Shuffle::{mode}>(step)", [*listed(operands[0]), DISCARD][:2], operands[1:])


def reduce(opcode: Opcode, operands: list[Operand]) -> Translation:
    (type,), name = opcode.types, opcode.take(*_REDUCTIONS)
    formula = f"{name}imum{'_or_nan' if opcode.take('NaN') else ''}(a, b)" if type == "f32" else _REDUCTIONS[name]
    statement = f"reduce<{TYPES[type]}>(step, [](auto a, auto b) {{ return {formula}; }})"
    return Translation(statement, operands[:1], operands[1:])


def vote(opcode: Opcode, operands: list[Operand]) -> Translation:
    statement = f"vote(step, [](Mask ayes, Mask voters) {{ return {_VOTES[opcode.take(*_VOTES)]}; }})"
    return Translation(statement, operands[:1], operands[1:])


def elect(opcode: Opcode, operands: list[Operand]) -> Translation:
    return Translation("elect(step)", listed(operands[0]), operands[1:])


def active_mask(opcode: Opcode, operands: list[Operand]) -> Translation:
    return Translation("lanewise<U32>(step, [&] { return step.active; })", operands, [])


def move_matrix(opcode: Opcode, operands: list[Operand]) -> Translation:
    opcode.take("m8n8")
    opcode.take("trans")
    return Translation("move_matrix(step)", [single(operands[0])], [single(operands[1])])


def multiply_matrices(opcode: Opcode, operands: list[Operand]) -> Translation:
    rows, _, depth = re.findall(r"\d+", opcode.take(*_MATRIX_SHAPES))
    if (opcode.take("row", "col"), opcode.take("row", "col")) != ("row", "col"):
        raise ValueError("another layout")
    types = [_MATRIX_TYPES[type] for type in opcode.types]
    # Triton always asks for integer sums to saturate.
    saturates = "true" if opcode.types[0] == "s32" and opcode.take("satfinite") else "false"
    results, a, b, c = map(listed, operands)
    statement = f"multiply_matrices<{rows}, {depth}, {', '.join(types)}, {saturates}>(step)"
    return Translation(statement, results, [*a, *b, *c])


def multiply_in_warp_group(opcode: Opcode, operands: list[Operand]) -> Translation:
    if opcode.take("fence", "commit_group", "wait_group"):
        return Translation("require_whole_warp(step)", [], [])
    opcode.take("mma_async")
    _, columns, depth = re.findall(r"\d+", opcode.take(*(name for name in opcode.modifiers if name.startswith("m64n"))))
    sums, a, b, adds, *options = operands
    signs, transposes = options[:2], [0, 0, *options[2:]][-2:]
    if any(sign != 1 for sign in signs):
        raise ValueError("a negated matrix")
    parameters = [columns, depth, *(_MATRIX_TYPES[type] for type in opcode.types), int(not isinstance(a, list))]
    statement = f"multiply_in_warp_group<{', '.join(map(str, parameters + transposes))}>(step)"
    return Translation(statement, listed(sums), ["%tid.x", adds, b, *listed(a), *listed(sums)])


TRANSLATORS = {
    "shfl": shuffle,
    "redux": reduce,
    "vote": vote,
    "elect": elect,
    "activemask": active_mask,
    "movmatrix": move_matrix,
    "mma": multiply_matrices,
    "wgmma": multiply_in_warp_group,
}
