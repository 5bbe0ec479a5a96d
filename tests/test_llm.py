import gc
import json
import math
import warnings
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxinfer import LLM, CapacityError, InputError, JaxinferWarning, ModelError, SamplingParams
from jaxinfer.tools.bench.synthetic import run_from_depth
from tests.engine.checks import check_idle, scheduling
from tests.tiny_models import GOLDEN, IM_END, hf_config, hf_weights, write_folder

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_logits_match_llama_cpp():
    golden = np.load(GOLDEN / "nanbeige-q4_k_m.npz")
    with LLM(GOLDEN / "nanbeige-q4_k_m.gguf", progress=False) as llm:
        logits = llm.logits(golden["tokens"])
    assert logits.dtype == np.float32 and logits.shape == golden["logits"].shape
    assert np.sqrt(np.mean((logits - golden["logits"]) ** 2)) < 1.5 * golden["peer_rms_error"]


def test_greedy_tokens_and_all_logprobs_follow_the_logits(tiny_llm):
    (result,) = tiny_llm.generate("the rain in Spain " * 6, replace(GREEDY, logprobs=3, prompt_logprobs=0))
    tokens = result.prompt_tokens + result.tokens
    expected = log_softmax(tiny_llm.logits(tokens))[:-1]
    assert result.tokens == expected[-12:].argmax(-1).tolist() and result.finish_reason == "length"
    assert result.text == tiny_llm.tokenizer.decode(result.tokens)
    assert result.prompt_logprobs[0] is None
    entries = result.prompt_logprobs[1:] + result.logprobs
    assert [entry.token for entry in entries] == tokens[1:]
    np.testing.assert_allclose([e.logprob for e in entries], expected[range(len(entries)), tokens[1:]], atol=1e-5)
    assert list(result.logprobs[-1].top) == np.argsort(-expected[-1])[:3].tolist()
    assert result.timings.prefill > 0 and result.timings.decode > 0


def test_every_form_of_prompt(tiny_llm):
    (one,) = tiny_llm.generate("hi", GREEDY)
    for prompts in (
        [104, 105],
        (104, 105),
        np.array([104, 105]),
        np.array([[104, 105]]),
        iter(["hi"]),
    ):
        assert [result.choices for result in tiny_llm.generate(prompts, GREEDY)] == [one.choices]
    assert tiny_llm.generate([]) == tiny_llm.chat([]) == tiny_llm.score([]) == []
    assert len(tiny_llm.generate("", GREEDY)[0].prompt_tokens) == 1


def test_an_unset_seed_is_drawn_per_prompt_and_repeats_the_answer(tiny_llm):
    params = SamplingParams(max_tokens=20, n=2, ignore_eos=True)
    first, second = tiny_llm.generate(["a", "a"], params)
    assert first.seed != second.seed and first.choices[0] != first.choices[1]
    assert tiny_llm.generate("a", replace(params, seed=first.seed))[0].choices == first.choices


def test_how_answers_end(tiny_llm):
    letters = replace(GREEDY, temperature=1, seed=0, max_tokens=40, logit_bias=dict.fromkeys(range(97, 123), 50))
    (whole,) = tiny_llm.generate("x", letters)
    stop, token = whole.text[20:23], whole.tokens[9]
    by_text, by_token, by_end, by_context = tiny_llm.generate(
        ["x", "x", "x", [1] * 500],
        [
            replace(letters, stop=stop),
            replace(letters, stop_token_ids=[token]),
            SamplingParams(logit_bias={IM_END: 100}, min_tokens=3),
            SamplingParams(ignore_eos=True),
        ],
    )
    assert (by_text.text, by_text.finish_reason) == (whole.text.split(stop)[0], "stop")
    assert (by_token.text, by_token.tokens[-1]) == (whole.text.split(chr(token))[0], token)
    assert by_end.tokens[3:] == [IM_END] and by_end.finish_reason == "stop"
    assert (len(by_context.tokens), by_context.finish_reason) == (12, "length")


def test_a_bad_prompt_fails_alone(tiny_llm):
    bad = {
        "context is 512": [1] * 600,
        "no room": [1] * 512,
        "outside": [288],
        "integer": [1.5],
        "None": None,
        "chat": HELLO,
    }
    with pytest.warns(JaxinferWarning, match="6 of 7 prompts failed, first at index 1"):
        good, *failed = tiny_llm.generate(["ok", *bad.values()], GREEDY)
    assert good.choices == tiny_llm.generate("ok", GREEDY)[0].choices
    for cause, result in zip(bad, failed, strict=True):
        assert cause in result.error and (result.finish_reason, result.text) == ("error", "")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda llm: llm.generate(None), InputError, "must be a list"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), InputError, "2 prompts and 1"),
        (lambda llm: llm.generate("a", {"max_tokens": 1}), InputError, "must be a SamplingParams"),
        (lambda llm: llm.chat("Hello"), InputError, "generate takes text"),
        (lambda llm: llm.logits([]), InputError, "one or more"),
        (lambda llm: llm.logits([1] * 513), CapacityError, "513 tokens"),
        (lambda llm: llm.stream([1] * 512), CapacityError, "no room"),
        (lambda llm: llm.stream("a", tools=[{}]), InputError, "apply to chat messages"),
        (lambda llm: LLM("any", speculate=4), InputError, "speculate=4"),
        (lambda llm: LLM("any", prefix_cache="no"), InputError, "True or False"),
        (lambda llm: LLM(llm.tokenizer.name, speculate="lokup"), ModelError, "speculate takes"),
        (lambda llm: LLM(llm.tokenizer.name, speculate=GOLDEN / "qwen2-q4_0.gguf"), InputError, "same vocabulary"),
    ],
)
def test_a_bad_call_is_refused(tiny_llm, call, error, message):
    with pytest.raises(error, match=message):
        call(tiny_llm)


def test_chat_renders_the_template_and_enforces_a_tool_call(tiny_llm):
    (reply,) = tiny_llm.chat(HELLO, GREEDY)
    (raw,) = tiny_llm.generate("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n", GREEDY)
    assert (reply.prompt_tokens, reply.tokens) == (raw.prompt_tokens, raw.tokens)
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [{"type": "function", "function": {"name": "lamp", "parameters": schema | {"additionalProperties": False}}}]
    (called,) = tiny_llm.chat(HELLO, SamplingParams(seed=0), tools=tools, tool_choice="required")
    (call,) = called.tool_calls[:1]
    assert called.finish_reason == "tool_calls" and call["function"]["name"] == "lamp"
    assert json.loads(call["function"]["arguments"]) in ({"on": True}, {"on": False})


def test_a_final_message_is_continued(tiny_llm):
    begun = [*HELLO, {"role": "assistant", "content": "Good"}]
    (raw,) = tiny_llm.generate("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nGood", GREEDY)
    (whole,) = tiny_llm.chat(begun, GREEDY, continue_final_message=True)
    streamed = list(tiny_llm.stream(begun, GREEDY, continue_final_message=True))[-1].result
    assert (whole.prompt_tokens, whole.text) == (streamed.prompt_tokens, streamed.text) == (raw.prompt_tokens, raw.text)


@pytest.mark.filterwarnings("ignore::jaxinfer.errors.JaxinferWarning")
def test_an_answer_that_fails_a_relaxed_keyword_is_an_error(tiny_llm):
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    whole, cut = tiny_llm.chat([HELLO] * 2, [SamplingParams(json_schema=twins, max_tokens=most) for most in (200, 2)])
    assert (whole.finish_reason, json.loads(whole.text)) == ("error", [1, 1]) and "uniqueItems" in whole.error
    assert (cut.finish_reason, cut.error) == ("length", None)


def test_thinking_ends_at_its_budget_and_the_constraint_begins_after_it(tiny_folder):
    template = "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}"
    params = SamplingParams(seed=0, thinking_budget=5, choices=["yes", "no"], logit_bias={120: 50})
    with LLM(tiny_folder, chat_template=template, progress=False) as llm:
        thinking, direct = (llm.chat(HELLO, params, template_args={"enable_thinking": on})[0] for on in (True, False))
    assert (thinking.reasoning, direct.reasoning) == ("xxxxx", "")
    assert {thinking.text, direct.text} <= {"yes", "no"}


def test_a_stream_adds_up_to_the_result(tiny_llm):
    params = SamplingParams(seed=1, max_tokens=60, n=2, logprobs=1, stop=["e", "zq"])
    (whole,), chunks = tiny_llm.chat(HELLO, params), list(tiny_llm.stream(HELLO, params))
    assert chunks[-1].result == whole
    for index, choice in enumerate(whole.choices):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert "".join(chunk.text for chunk in own) == choice.text
        assert [token for chunk in own for token in chunk.tokens] == choice.tokens
        assert [entry for chunk in own for entry in chunk.logprobs] == choice.logprobs
        assert [chunk.finish_reason for chunk in own] == [None] * (len(own) - 1) + [choice.finish_reason]


def test_streams_interleave_and_closing_one_cancels_it(tiny_llm):
    long = replace(GREEDY, max_tokens=300)
    kept, closed = tiny_llm.stream("a", long), tiny_llm.stream("b", long)
    first, _ = next(kept), next(closed)
    closed.close()
    assert len(tiny_llm.engine.scheduler) == 1
    (whole,) = tiny_llm.generate("a", long)
    assert [token for chunk in (first, *kept) for token in chunk.tokens] == whole.tokens
    check_idle(tiny_llm.engine)


def test_score(tiny_llm):
    (greedy,) = tiny_llm.generate("abc", GREEDY)
    with pytest.warns(JaxinferWarning, match="1 of 6"):
        best, text, merged, empty, bare, bad = tiny_llm.score(
            [("abc", greedy.tokens), ("abc", "xyz"), ("at h", "ere"), ("abc", ""), ("", "ab"), ("a", [1] * 600)]
        )
    assert best.is_greedy and not text.is_greedy and text.tokens == [120, 121, 122]
    expected = log_softmax(tiny_llm.logits([97, 98, 99, 120, 121]))[[2, 3, 4], text.tokens]
    assert text.logprob == pytest.approx(expected.sum(), abs=1e-4)
    assert tiny_llm.tokenizer.decode(merged.tokens) == "here"  # "he" is one token
    assert (empty.logprob, empty.token_logprobs, bare.tokens) == (0, [], [97, 98])
    assert math.isnan(bad.logprob) and "context" in bad.error


def test_nothing_compiles_after_loading(tiny_folder):
    compiled = []

    def note(event, *_, **__):
        compiled.extend([event] * ("compile" in event))

    with LLM(tiny_folder, progress=False) as llm:
        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            llm.generate([[1] * length for length in range(1, 400, 9)], SamplingParams(max_tokens=3))
            llm.generate([1, 2] * 20, SamplingParams(max_tokens=50, temperature=0, presence_penalty=1, logprobs=5))
            llm.chat(HELLO, SamplingParams(regex="a{3}", top_k=3, logit_bias={1: 2}, n=3))
            assert compiled == []
            jax.jit(lambda x: x + 1)(1)  # which shows that the listener hears
            assert compiled
        finally:
            jax.monitoring.unregister_event_duration_listener(note)


def test_the_cache_is_updated_in_place(tiny_llm):
    before = tiny_llm.engine.runner.state.pools[0].keys.unsafe_buffer_pointer()
    tiny_llm.generate([[1] * 100, [2]], GREEDY)
    assert tiny_llm.engine.runner.state.pools[0].keys.unsafe_buffer_pointer() == before


@pytest.mark.parametrize("loses_pool", [False, True])
def test_ctrl_c_leaves_the_llm_usable(tiny_llm, monkeypatch, loses_pool):
    runner, prompt, long = tiny_llm.engine.runner, [3] * 100, replace(GREEDY, max_tokens=60)
    (expected,) = tiny_llm.generate(prompt, long)

    def interrupted(*arguments, decode=runner.decode):
        donated = runner.state
        decode(*arguments)
        runner.state = donated if loses_pool else runner.state
        raise KeyboardInterrupt

    with scheduling(tiny_llm):
        bystander = tiny_llm.stream(prompt, long)
        first = next(bystander)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(runner, "decode", interrupted)
            tiny_llm.generate(["a", "b"], long)
        (after,) = tiny_llm.generate(prompt, long)
        assert after.choices == expected.choices
        assert [token for chunk in (first, *bystander) for token in chunk.tokens] == expected.tokens


@pytest.mark.parametrize("kv_cache", ["f16", "q4"])
def test_nan_fails_its_own_row_and_poisons_no_page(tmp_path, kv_cache):
    weights = hf_weights(hf_config("nanbeige"))
    weights["model.embed_tokens.weight"][200] = np.nan
    safe, stem = replace(GREEDY, logit_bias={200: -100}, logprobs=0), list(range(100))
    with LLM(write_folder(tmp_path, "nanbeige", weights=weights), kv_cache=kv_cache, progress=False) as llm:
        expected = [result.choices for result in llm.generate([stem, "a"], safe)]
        with scheduling(llm, chunk=128) as scheduler, warnings.catch_warnings(action="ignore"):
            prompts = [[*stem, 200] + [1] * 100, "b", stem]
            in_prompt, generated, good = llm.generate(prompts, [safe, replace(GREEDY, logit_bias={200: 100}), safe])
            assert not any(200 in tokens for _, tokens in scheduler.store.entries)
            assert [result.choices for result in llm.generate([stem, "a"], safe)] == expected
    assert "NaN" in in_prompt.error and "NaN" in generated.error and generated.tokens == [200]
    assert good.choices == expected[0]


@pytest.mark.parametrize("kv_cache", ["f16", "q4"])
def test_a_synthetic_prefix_is_finite_and_never_shared(tiny_folder, kv_cache):
    prompt = [1] * 301
    with LLM(tiny_folder, kv_cache=kv_cache, progress=False) as llm:
        (done,) = run_from_depth(llm, {llm.engine.prompts.completion(prompt, GREEDY): 300})
        (real,) = llm.generate(prompt, GREEDY)
    assert (done.error, done.cached_tokens, len(done.tokens), real.cached_tokens) == (None, 300, 12, 0)


def test_close_returns_the_arrays_and_ends_streams(tiny_folder, capsys):
    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    llm = LLM(tiny_folder)
    assert "f16 cache, context 512" in capsys.readouterr().err
    stream = llm.stream("a", replace(GREEDY, max_tokens=300))
    next(stream)
    llm.close()
    llm.close()
    assert sum(array.nbytes for array in jax.live_arrays()) <= before
    with pytest.warns(JaxinferWarning, match="closed"):
        assert list(stream)[-1].finish_reason == "error"
    for call in (lambda: llm.generate("a"), lambda: llm.stream("a"), lambda: llm.logits([1])):
        with pytest.raises(InputError, match="closed"):
            call()


def test_logits_reads_an_iterator_once(tiny_llm):
    np.testing.assert_array_equal(tiny_llm.logits(iter([1, 2, 3])), tiny_llm.logits([1, 2, 3]))


def test_stream_takes_its_documented_keyword(tiny_llm):
    params = SamplingParams(max_tokens=2, temperature=0)
    *_, last = tiny_llm.stream(prompt_or_messages="a", params=params)
    assert last.result.tokens == tiny_llm.generate("a", params)[0].tokens
