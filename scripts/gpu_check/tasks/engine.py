"""The whole engine: its answers, and its speed alone and in turn with llama.cpp."""

import statistics
from contextlib import closing
from pathlib import Path

from gpu_check.llama.peer import Peer, settings_for
from gpu_check.tasks.requests import QUIET, bits, generate, prompts_of, tokens_per_second
from gpu_check.tasks.variants import Variant
from gpu_check.worker import Events, Result, Turn, attempt
from jaxinfer import LLM, SamplingParams
from jaxinfer.cpu.threads import available_threads
from jaxinfer.loaders.open import describe
from jaxinfer.tools.bench.rows import Row, parse_row

QUESTION = "What is the capital of France?"
_ROUNDS = 3
_CARD_STEPS, _CPU_STEPS, _INTERPRETED_STEPS = 64, 16, 3  # of a timed decode
_BATCH = 16


def answer(variant: Variant, model: str) -> Events:
    with LLM(model, backend=variant.as_users_get_it(), kv_cache="q4", context=1024, max_batch=8, **QUIET) as llm:
        (result,) = llm.chat([{"role": "user", "content": QUESTION}], SamplingParams(temperature=0, max_tokens=16))
    yield Result("answer", f"{Path(model).name}, {variant.name}", "", repr(result.text), "Paris" in result.text)


def _same_in_a_batch(llm: LLM, interpreted: bool) -> tuple[str, bool]:
    """On a card the batch is wider than the narrowest decode step, and its long prompt spans two prefill steps."""
    prompts = prompts_of(3, 63, 130) if interpreted else prompts_of(3, 63, 130, 700, *range(20, 28))
    together, compared = generate(llm, prompts, 4), prompts[:4]
    alone = [generate(llm, [prompt], 4)[0] for prompt in compared]
    differing = [len(one.prompt_tokens) for one, many in zip(alone, together, strict=False) if bits(one) != bits(many)]
    is_sound = all(len(bits(one)) == 4 and all(logprob <= 0 for _, logprob in bits(one)) for one in alone)
    if differing or not is_sound:
        return f"prompts of {differing} tokens differ; alone, the first gave {bits(alone[0])}", False
    return "the same bits", True


def _open(model: str, names: list[str], steps: int, **options: object) -> tuple[LLM, list[Row], list[Row]]:
    """The engine, the rows that the model's context holds, and those that it does not."""
    limit, rows = describe(model).config.context, [parse_row(name) for name in names]
    fitting = [row for row in rows if row.length(steps) <= limit]
    context = min(limit, max([1024, *(row.length(steps) for row in fitting)]))
    llm = LLM(model, context=context, max_batch=max(_BATCH, *(row.sequences for row in rows)), **options, **QUIET)
    print(llm)
    return llm, fitting, [row for row in rows if row not in fitting]


def _warm_up(llm: LLM) -> None:
    generate(llm, prompts_of(40), 3, [64], logprobs=None)
    generate(llm, prompts_of(*[2] * llm.plan.max_batch), 3, logprobs=None)


def _speed(llm: LLM, row: Row, steps: int) -> tuple[str, bool]:
    return f"{statistics.median(tokens_per_second(llm, row, steps) for _ in range(_ROUNDS)):,.0f}", True


def exercise(
    variant: Variant, model: str, sections: list[str], kv_cache: str, rows: list[str], peer: str | None
) -> Events:
    steps, name = _INTERPRETED_STEPS if variant.interpreted else _CARD_STEPS, Path(model).stem
    llm, fitting, too_long = _open(model, rows, steps, backend=variant.backend(), kv_cache=kv_cache)
    if "invariance" in sections:
        yield attempt("invariance", name, variant.name, _same_in_a_batch, llm, variant.interpreted)
    if sections == ["invariance"]:
        return
    _warm_up(llm)
    if "speed" in sections:
        yield Turn()
        for row in fitting:
            yield attempt("speed", f"{name} {row.name}", f"{variant.name}, {kv_cache}", _speed, llm, row, steps)
    for row in too_long:
        section = "speed" if "speed" in sections else "llama.cpp"
        column = f"{variant.name}, {kv_cache}" if section == "speed" else "jaxinfer"
        yield Result(section, f"{name} {row.name}", column, "past the model's context")
    if peer:
        yield Turn(after="llama.cpp")
        with closing(Peer(peer, model, not variant.interpreted, available_threads(), steps)) as llama:
            for row in fitting:
                yield from _in_turn("llama.cpp", f"{name} {row.name}", llm, llama, row)


def on_cpu(model: str, rows: list[str], peer: str) -> Events:
    llm, fitting, too_long = _open(model, rows, _CPU_STEPS, backend="cpu", kv_cache="f16")
    name = f"{Path(model).stem}, {available_threads()} threads,"
    yield from (Result("cpu", f"{name} {row.name}", "jaxinfer", "past the model's context") for row in too_long)
    yield Turn(after="llama.cpp")
    _warm_up(llm)  # not before its turn: the threads spin, and would slow every other job
    with closing(Peer(peer, model, False, available_threads(), _CPU_STEPS)) as llama:
        for row in fitting:
            yield from _in_turn("cpu", f"{name} {row.name}", llm, llama, row)


def _in_turn(section: str, label: str, llm: LLM, peer: Peer, row: Row) -> Events:
    """Finds llama.cpp's fastest setting, and then alternates the two engines."""
    if not peer.is_built:
        yield Result(section, label, "jaxinfer", _speed(llm, row, peer.steps)[0])
        yield Result(section, label, "llama.cpp", "not built", False)
        return
    tried = {setting: peer.measure(row, setting) for setting in settings_for(row, peer.on_card)}
    best = max(tried, key=lambda setting: tried[setting] or 0)
    rounds = [(tokens_per_second(llm, row, peer.steps), peer.measure(row, best) or 0) for _ in range(_ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(label, "rounds of (jaxinfer, llama.cpp):", rounds)
    yield Result(section, label, "jaxinfer", f"{ours:,.1f}")
    if theirs:
        yield Result(section, label, "llama.cpp", f"{theirs:,.1f} ({best})")
        yield Result(section, label, "Ratio", f"{ours / theirs:.2f}")
    trials = ", ".join(f"{setting} {speed:.0f}" if speed else f"{setting} failed" for setting, speed in tried.items())
    yield Result(section, label, "Settings tried (cache+flags/ubatch)", trials, bool(theirs) and all(tried.values()))
