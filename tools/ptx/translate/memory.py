"""Instructions that access memory or order accesses."""

from tools.ptx.parser import Address, Operand, Register
from tools.ptx.translate.arithmetic import lanewise, register_type
from tools.ptx.translate.opcode import DISCARD, TYPES, Opcode, Translation, listed, raw, single

_SPACES = {"global": "global", "const": "global", "shared": "shared", "shared::cta": "shared", "local": "local"}
_WINDOWS = {"global": "0", "shared": "kSharedWindow", "local": "kLocalWindow"}
_CACHE_HINTS = "ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak"
_ORDERINGS = {"relaxed": (0, 0), "volatile": (0, 0), "acquire": (1, 0), "release": (0, 1), "acq_rel": (1, 1)}
_UPDATES = {
    "add": "old + b",
    "min": "old < b ? old : b",
    "max": "old > b ? old : b",
    "and": "old & b",
    "or": "old | b",
    "xor": "old ^ b",
    "exch": "b",
    "cas": "old == b ? c : old",
    "inc": "old >= b ? 0 : old + 1",
    "dec": "old == 0 || old > b ? b : old - 1",
}
NOTHING = Translation("", [], [])


def _space(opcode: Opcode) -> str:
    return _SPACES.get(opcode.take(*_SPACES), "generic")


def _address(operand: Operand) -> list[Operand]:
    if not isinstance(operand, Address):
        raise ValueError("no address")
    return [operand.base, operand.offset]


def _drop_hints(opcode: Opcode) -> None:
    """There are no caches here. A policy for one is a last operand, which is ignored."""
    hints = [modifier for modifier in opcode.modifiers if modifier in _CACHE_HINTS or modifier[:4] in ("L1::", "L2::")]
    for hint in hints:
        opcode.take(hint)


def _atomic(opcode: Opcode, kind: str, update: str, result: Operand, address: Operand, *values: Operand) -> Translation:
    (type,) = opcode.types
    if type not in ("b16", "b32", "u32", "s32", "f32", "b64", "u64", "s64", "f64"):
        raise ValueError("an atomic of another type")
    space = _space(opcode)
    acquires, releases = _ORDERINGS[opcode.take(*_ORDERINGS) or "relaxed"]
    if opcode.take("cta", "gpu", "sys") == "cta" and space != "shared":
        raise ValueError("an atomic that other blocks do not see as one")
    function = f"[](auto old, auto b, auto c) {{ return {update}; }}"
    statement = f"atomic<Space::{space}, {TYPES[type]}, Atomic::{kind}>(step, {{{acquires}, {releases}}}, {function})"
    return Translation(statement, [single(result)], [*_address(address), *map(single, [*values, 0, 0][:2])])


def _is_atomic(opcode: Opcode) -> bool:
    return any(modifier in _ORDERINGS for modifier in opcode.modifiers)


def load(opcode: Opcode, operands: list[Operand]) -> Translation:
    type, results = raw(opcode.types[0]), listed(operands[0])
    _drop_hints(opcode)
    if opcode.take("param", "param::entry"):  # a parameter's name stands for its value
        name, offset = _address(operands[1])
        if offset != 0:
            raise ValueError("a part of a parameter")
        return lanewise("a", [TYPES[type]] * 2, [operands[0], name])
    if len(results) > 1:
        opcode.take("volatile")  # a vector is not read atomically, so it races as any other load does
    if _is_atomic(opcode):
        return _atomic(opcode, "load", "old", operands[0], operands[1])
    opcode.take(f"v{len(results)}")
    space = _space(opcode)
    space = "read_only" if space == "global" and opcode.take("nc") else space
    types = f"{TYPES[type]}, {register_type(type, results[0])}"
    return Translation(f"load<Space::{space}, {types}, {len(results)}>(step)", results, _address(operands[1]))


def store(opcode: Opcode, operands: list[Operand]) -> Translation:
    type, values = raw(opcode.types[0]), listed(operands[1])
    _drop_hints(opcode)
    if _is_atomic(opcode):
        return _atomic(opcode, "store", "b", DISCARD, *operands[:2])
    opcode.take(f"v{len(values)}")
    statement = f"store<Space::{_space(opcode)}, {TYPES[type]}, {len(values)}>(step)"
    return Translation(statement, [], [*_address(operands[0]), *values])


def update(opcode: Opcode, operands: list[Operand]) -> Translation:
    formula = _UPDATES[opcode.take(*_UPDATES)]
    return _atomic(opcode, "update", formula, *([DISCARD] if opcode.name == "red" else []), *operands)


def fence(opcode: Opcode, operands: list[Operand]) -> Translation:
    if opcode.take("proxy"):  # between ways of reaching memory that are one here
        return hint(opcode, operands)
    opcode.take("sc", "acq_rel")
    return Translation("fence(step.warp)", [], []) if opcode.take("cta", "gl", "gpu", "sys") != "cta" else NOTHING


def convert_address(opcode: Opcode, operands: list[Operand]) -> Translation:
    sign = "-" if opcode.take("to") else "+"
    return lanewise(f"a {sign} {_WINDOWS[_space(opcode)]}", [TYPES[opcode.types[0]]] * 2, operands)


def move_matrices(opcode: Opcode, operands: list[Operand]) -> Translation:
    is_load = opcode.name == "ldmatrix"
    registers, address = listed(operands[0 if is_load else 1]), _address(operands[1 if is_load else 0])
    opcode.take("m8n8")
    opcode.take(f"x{len(registers)}")
    options = f"Space::{_space(opcode)}, {len(registers)}, {'true' if opcode.take('trans') else 'false'}"
    if is_load:
        return Translation(f"load_matrices<{options}>(step)", registers, address)
    return Translation(f"store_matrices<{options}>(step)", [], [*address, *registers])


def copy(opcode: Opcode, operands: list[Operand]) -> Translation:
    """Groups are counted for the warp, so all of its lanes must commit and wait together."""
    opcode.take("async")
    commit, wait = "commit_copies(step.warp)", "wait_for_copies(step.warp, step[0]->lane[0])"
    groups = {"commit_group": commit, "wait_group": wait, "wait_all": f"{commit}; {wait}"}
    if action := opcode.take(*groups):
        return Translation(f"require_whole_warp(step); {groups[action]}", [], operands or [0])
    operands = operands[:-1] if "L2::cache_hint" in opcode.modifiers else operands
    _drop_hints(opcode)
    if (_space(opcode), _space(opcode)) != ("shared", "global"):
        raise ValueError("another kind of copy")
    target, source, size, *wanted = operands
    by_predicate = isinstance(operands[-1], Register) and operands[-1].bits == 1
    statement = f"copy_async<{str(by_predicate).lower()}>(step)"
    return Translation(statement, [], [*_address(target), *_address(source), size, *(wanted or [size])])


def hint(opcode: Opcode, operands: list[Operand]) -> Translation:
    """It changes nothing that the executor models."""
    opcode.modifiers.clear()
    return NOTHING


TRANSLATORS = {
    "ld": load,
    "st": store,
    "atom": update,
    "red": update,
    "fence": fence,
    "membar": fence,
    "cvta": convert_address,
    "ldmatrix": move_matrices,
    "stmatrix": move_matrices,
    "cp": copy,
    **dict.fromkeys(["griddepcontrol", "prefetch", "createpolicy", "nanosleep"], hint),
}
