"""Instructions in which each lane works alone, as C++ formulas of their sources a, b, c and d."""

from functools import reduce

from tools.ptx.parser import Address, Operand, Register
from tools.ptx.translate.opcode import TYPES, Opcode, Translation, bits, is_float, listed, raw, single

_ROUNDING = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_LOGIC = {"and": "a & b", "or": "a | b", "xor": "a ^ b", "not": "~a"}

# By name and mode: the formula, and the types of the result and the sources. T is the opcode's type, W twice as wide.
_INTEGER = {
    **{name: (formula, "T T T" if "b" in formula else "T T") for name, formula in _LOGIC.items()},
    "add": ("a + b", "T T T"),
    "sub": ("a - b", "T T T"),
    "neg": ("-a", "T T"),
    "abs": ("a < 0 ? -a : a", "T T"),
    "cnot": ("a == 0", "T T"),
    "min": ("a < b ? a : b", "T T T"),
    "max": ("a > b ? a : b", "T T T"),
    "mul.lo": ("a * b", "T T T"),
    "mul.hi": ("high_product(a, b)", "T T T"),
    "mul.wide": ("W::Value(a) * b", "W T T"),
    "mad.lo": ("a * b + c", "T T T T"),
    "mad.hi": ("high_product(a, b) + c", "T T T T"),
    "mad.wide": ("W::Value(a) * b + c", "W T T W"),
    "div": ("quotient(a, b)", "T T T"),
    "rem": ("a - quotient(a, b) * b", "T T T"),
    "shl": ("shift_left(a, b)", "T T U32"),
    "shr": ("shift_right(a, b)", "T T U32"),
    "shf.l.wrap": ("join(a, b) << (c & 31) >> 32", "T T T U32"),
    "shf.l.clamp": ("join(a, b) << clamp(c, 0u, 32u) >> 32", "T T T U32"),
    "shf.r.wrap": ("join(a, b) >> (c & 31)", "T T T U32"),
    "shf.r.clamp": ("join(a, b) >> clamp(c, 0u, 32u)", "T T T U32"),
    "popc": ("__builtin_popcountll(a)", "U32 T"),
    "clz": ("leading_zeros(a)", "U32 T"),
    "bfind": ("8 * sizeof a - 1 - leading_zeros(std::make_unsigned_t<decltype(a)>(a < 0 ? ~a : a))", "U32 T"),
    "brev": ("reverse_bits(a)", "T T"),
    "bfe": ("extract_field(a, b & 255, c & 255)", "T T U32 U32"),
    "bfi": ("insert_field(a, b, c & 255, d & 255)", "T T T U32 U32"),
    "prmt": ("permute_bytes(a, b, c)", "T T T T"),
}

# The approximate instructions are exact here.
_FLOAT = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "neg": "-a",
    "rcp": "1 / a",
    "abs": "__builtin_fabs{f}(a)",
    "copysign": "__builtin_copysign{f}(b, a)",
    "fma": "__builtin_fma{f}(a, b, c)",
    "mad": "__builtin_fma{f}(a, b, c)",
    "sqrt": "__builtin_sqrt{f}(a)",
    "rsqrt": "1 / __builtin_sqrt(a)",
    "ex2": "__builtin_exp2{f}(a)",
    "lg2": "__builtin_log2{f}(a)",
    **{name: f"__builtin_{name}{{f}}(a)" for name in ("sin", "cos", "tanh")},
}

_ORDERED = {"eq": "a == b", "ne": "(a < b) | (a > b)", "lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b"}
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": f"({test}) | (a != a) | (b != b)" for name, test in _ORDERED.items()},
    "lo": "a < b",
    "ls": "a <= b",
    "hi": "a > b",
    "hs": "a >= b",
    "nan": "(a != a) | (b != b)",
    "num": "(a == a) & (b == b)",
}


def _function(formula: str, count: int, prelude: str = "") -> str:
    parameters = ", ".join(f"auto {name}" for name in "abcd"[:count])
    return f"[]({parameters}) {{ {prelude}return {formula}; }}"


def lanewise(formula: str, types: list[str], operands: list[Operand], prelude: str = "") -> Translation:
    """`types` are C++'s, for the result and each source."""
    if len(types) != len(operands):
        raise ValueError("wrong number of operands")
    result, *sources = map(single, operands)
    function = _function(formula, len(sources), prelude)
    return Translation(f"lanewise<{', '.join(types)}>(step, {function})", [result], sources)


def _flushed(*names: str) -> str:
    return "".join(f"{name} = flush({name}); " for name in names)


def _finish(opcode: Opcode, formula: str) -> str:
    for modifier, function in ("sat", "saturate"), ("relu", "relu"):
        formula = f"{function}({formula})" if opcode.take(modifier) else formula
    return formula


def _rounded(opcode: Opcode, translation: Translation) -> Translation:
    opcode.take("rn", "approx", "full")
    if opcode.types[0].startswith("bf16") or not (mode := opcode.take(*_ROUNDING)):
        return translation
    return translation._replace(statement=f"Rounding rounding({_ROUNDING[mode]}); {translation.statement}")


def _integer(opcode: Opcode, operands: list[Operand]) -> Translation:
    (type,) = opcode.types
    formula, signature = _INTEGER[".".join([opcode.name, *opcode.modifiers])]
    opcode.modifiers.clear()
    names = {"T": TYPES[type], "W": TYPES[f"{type[0]}{2 * bits(type)}"] if "W" in signature else ""}
    return lanewise(formula.replace("W", names["W"]), [names.get(name, name) for name in signature.split()], operands)


def _float(opcode: Opcode, operands: list[Operand]) -> Translation:
    type, sources = opcode.types[0], "abc"[: len(operands) - 1]
    types = [TYPES[type]] * len(operands)
    if len(opcode.types) == 2:  # as in `add.f32.f16`, where all sources but the last are narrow
        types[1:-1] = [TYPES[opcode.types[1]]] * (len(operands) - 2)
    if opcode.name in ("min", "max") and type != "f64":
        function = f"{opcode.name}imum{'_or_nan' if opcode.take('NaN') else ''}"
        formula = reduce(lambda left, right: f"{function}({left}, {right})", sources)
    elif opcode.name == "fma" and "16" in type:
        formula = "narrow_fma(a, b, c)"
    else:
        formula = _FLOAT[opcode.name].format(f="" if type == "f64" else "f")
    formula, prelude = _finish(opcode, formula), ""
    if type.startswith(("f32", "bf16")) and opcode.take("ftz"):
        formula, prelude = f"flush({formula})", _flushed(*sources)
    return _rounded(opcode, lanewise(formula, types, operands, prelude))


def calculate(opcode: Opcode, operands: list[Operand]) -> Translation:
    return (_float if is_float(opcode.types[0]) else _integer)(opcode, operands)


def compare(opcode: Opcode, operands: list[Operand]) -> Translation:
    (type,) = opcode.types
    if type.endswith("x2"):
        raise ValueError("a packed comparison")
    formula, types = _COMPARISONS[opcode.take(*_COMPARISONS)], ["Pred", TYPES[type], TYPES[type]]
    if logic := opcode.take("and", "or", "xor"):
        formula, types = _LOGIC[logic].replace("a", f"({formula})", 1).removesuffix("b") + "c", [*types, "Pred"]
    return lanewise(formula, types, operands, _flushed("a", "b") if type == "f32" and opcode.take("ftz") else "")


def look_up(opcode: Opcode, operands: list[Operand]) -> Translation:
    """With its table as a constant, the C++ compiler reduces `lop3` to an instruction or two."""
    *registers, table = operands
    if not isinstance(table, int):
        raise ValueError("a table that is not a plain number")
    return lanewise(f"look_up(a, b, c, {table})", ["U32"] * 4, registers)


def select(opcode: Opcode, operands: list[Operand]) -> Translation:
    return lanewise("c ? a : b", [*[TYPES[raw(opcode.types[0])]] * 3, "Pred"], operands)


def move(opcode: Opcode, operands: list[Operand]) -> Translation:
    (type,), (target, source) = opcode.types, operands
    whole, results, sources = TYPES[raw(type)], listed(target), listed(source)
    if isinstance(source, Address):
        return lanewise("a + b", [whole] * 3, [target, source.base, source.offset])
    if len(results) == len(sources) == 1:
        return lanewise("a", [whole, whole], operands)
    width = bits(type) // max(len(results), len(sources))
    if len(results) > 1:
        return Translation(f"split<U{width}, {whole}>(step)", results, sources)
    parts = [f"{whole}::Value({name}) << {width * i}" for i, name in enumerate("abcd"[: len(sources)])]
    return lanewise(" | ".join(parts), [whole, *[f"U{width}"] * len(sources)], [target, *sources])


def register_type(type: str, register: Operand) -> str:
    """An integer result may go to a wider register, which it fills."""
    is_long = isinstance(register, Register) and register.bits == 64
    return TYPES[f"{type[0]}64"] if is_long and not is_float(type) else TYPES[type]


def convert(opcode: Opcode, operands: list[Operand]) -> Translation:
    if opcode.take("pack"):
        return _convert_and_pack(opcode, operands)
    (target, source), formula = opcode.types, "a"
    prelude = _flushed("a") if source == "f32" and opcode.take("ftz") else ""
    if whole := opcode.take(*_TO_WHOLE):
        formula = f"__builtin_{_TO_WHOLE[whole]}{'' if source == 'f64' else 'f'}(a)"
    if not is_float(target):
        is_saturating = opcode.take("sat")
        cast = "to_integer<{}>" if is_float(source) else "saturated<{}>" if is_saturating else "{}"
        formula = f"{cast.format(TYPES[target].lower())}({formula})"
    elif target == "tf32" and opcode.take("rna"):
        return lanewise("(a + 0x1000) & ~0x1FFFu", ["U32", "U32"], operands)
    elif target.startswith("f16") and opcode.take("satfinite"):
        formula = "clamp(a, -65504.f, 65504.f)"
    formula = _finish(opcode, formula)
    if target in ("f16x2", "bf16x2") and source == "f32":
        statement = f"convert_pair<{TYPES[target]}>(step, {_function(formula, 1, prelude)})"
        return _rounded(opcode, Translation(statement, operands[:1], operands[1:]))
    return _rounded(opcode, lanewise(formula, [register_type(target, operands[0]), TYPES[source]], operands, prelude))


def _convert_and_pack(opcode: Opcode, operands: list[Operand]) -> Translation:
    opcode.take("sat")
    type, width = opcode.types[0], bits(opcode.types[0])
    formula = f"u32(u{width}(saturated<{type}>(a))) << {width} | u{width}(saturated<{type}>(b))"
    if width == 16:
        return lanewise(formula, ["U32", "S32", "S32"], operands)
    return lanewise(f"c << 16 | {formula}", ["U32", "S32", "S32", "U32"], operands)


def dot_product(opcode: Opcode, operands: list[Operand]) -> Translation:
    first, second = (type[0] for type in opcode.types)
    width, shift = (8, 0) if opcode.name == "dp4a" else (16, {"lo": 0, "hi": 16}[opcode.take("lo", "hi")])
    return lanewise(f"c + dot_product<{first}{width}, {second}8>(a, b >> {shift})", ["U32"] * 4, operands)


TRANSLATORS = {
    **dict.fromkeys([*(key.split(".")[0] for key in _INTEGER), *_FLOAT], calculate),
    "lop3": look_up,
    "setp": compare,
    "selp": select,
    "mov": move,
    "cvt": convert,
    "dp4a": dot_product,
    "dp2a": dot_product,
}
