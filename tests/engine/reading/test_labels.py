"""`classify`, `score` after messages and `render`, against the logits of each whole text."""

import numpy as np
import pytest

from jaxinfer import LLM, InputError, JaxinferWarning, SamplingParams
from jaxinfer.engine.reading.labels import Classifying
from tests.engine.checks import scheduling
from tests.engine.test_families import DATA  # which also asks for two CPU devices
from tests.ops.backends import slow
from tests.test_llm import HELLO, log_softmax
from tests.tiny_models import IM_END

PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


def logprob(llm, ids, start):
    return log_softmax(llm.logits(ids))[np.arange(start - 1, len(ids) - 1), ids[start:]].sum()


def assert_follows_the_logits(llm, result, wholes, start):
    logprobs = np.array([logprob(llm, ids, start) for ids in wholes.values()])
    assert list(result.probabilities) == list(wholes) and result.error is None
    assert result.label == list(wholes)[logprobs.argmax()] and sum(result.probabilities.values()) == pytest.approx(1)
    np.testing.assert_allclose(np.log(list(result.probabilities.values())), log_softmax(logprobs), atol=1e-4)


def test_in_a_chat_each_label_is_text_that_ends_the_turn(tiny_llm):
    encode, labels = tiny_llm.tokenizer.encode, ["no", "not", "x", "<|im_end|>"]
    prompt = encode(PROMPT, special=True)
    (result,) = tiny_llm.classify(HELLO, labels)
    assert_follows_the_logits(
        tiny_llm, result, {label: [*prompt, *encode(label), IM_END] for label in labels}, len(prompt)
    )


def test_after_text_every_label_is_scored_from_where_any_merges_with_it(tiny_llm):
    encode, labels = tiny_llm.tokenizer.encode, ["ex", "ax", "o"]
    merging, empty, ids = tiny_llm.classify(["at h", "", [1, 2]], np.array(labels))  # "he" is one token
    assert_follows_the_logits(
        tiny_llm, merging, {label: encode("at h" + label) for label in labels}, len(encode("at "))
    )
    assert_follows_the_logits(tiny_llm, empty, {label: [IM_END, *encode(label)] for label in labels}, 1)
    assert_follows_the_logits(tiny_llm, ids, {label: [1, 2, *encode(label)] for label in labels}, 2)
    with pytest.warns(JaxinferWarning, match="'abc' starts with 'ab'"):
        tiny_llm.classify("x", ["abc", "b", "ab"])


def assert_like_scoring_each_label_alone(llm, rounding=0):
    """Bit for bit in the logprobs. The prompts end on both sides of a page's end."""
    endings = {"1": [9], "2": [4, 5], "3": [4, 6, 7], "9": [*range(20, 29)], "70": [8] * 70}
    prompts = [[3 + (7 * at) % 200 for at in range(length)] for length in (1, 56, 57, 63, 64, 65, 130)]
    tasks = [Classifying(prompt, endings) for prompt in prompts]
    list(llm.engine.run(tasks))
    for task in tasks:
        alone = np.array([score.logprob for score in llm.score([(task.prompt, ids) for ids in endings.values()])])
        weights = np.exp(alone - alone.max())
        np.testing.assert_allclose(
            list(task.result.probabilities.values()), weights / weights.sum(), rtol=1e-12 + rounding
        )


@pytest.mark.parametrize("model", ["tiny_llm", "mixed_llm"])
def test_going_back_gives_the_bits_of_scoring_each_label_alone(model, request):
    """The second model has recurrent state, a window and a quantized cache."""
    with scheduling(llm := request.getfixturevalue(model), chunk=50, rows=5):
        assert_like_scoring_each_label_alone(llm)


@slow
@pytest.mark.filterwarnings("ignore:.*tokenizer")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("families/qwen35", {"kv_cache": "q4", "max_batch": 1}),
        ("families/lfm2", {"device_layers": 1}),
        ("families/gemma4", {"kv_cache": "q8"}),
        ("families/gpt-oss", {}),
        ("families/gemma3", {"devices": 2}),
        ("families/smollm3", {"kv_placement": "host", "kv_cache": "q4"}),
        ("families/smollm3", {"replicas": 2}),
        ("drafts/qwen35", {}),
    ],
)
def test_so_it_does_in_other_families_and_placements(model, options):
    rounding = 1e-4 if "kv_placement" in options else 0  # pages on the host are promised no more
    with LLM(DATA.parent / model, context=256, progress=False, **options) as llm:
        assert_like_scoring_each_label_alone(llm, rounding)
        texts = [[5] * 70, [*range(3, 140)]]
        for pooling in ("last", "mean"):
            alone = np.concatenate([llm.embed(text, pooling=pooling) for text in texts])
            np.testing.assert_allclose(llm.embed(texts, pooling=pooling), alone, rtol=0, atol=rounding)


def test_a_bad_item_fails_alone(tiny_llm):
    with pytest.warns(JaxinferWarning, match="3 of 4 prompts failed, first at index 0") as caught:
        missing, fits, long, roleless = tiny_llm.classify(
            [np.nan, "a" * 511, "a" * 512, [{"content": "a"}]], ["xy", "z"]
        )
    assert caught[0].filename == __file__ and fits.label and (long.label, long.probabilities) == (None, {})
    assert "nan" in missing.error and "513 tokens" in long.error and "role" in roleless.error
    assert tiny_llm.classify([], ["a", "b"]) == []


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("yes,no", "must be a list"),
        (["yes"], "from 2"),
        (map(str, range(10**9)), "to 1,024"),
        (["yes", " "], "not blank"),
        ([0, 1], "must be text"),
        (["yes", "no", "yes"], "'yes' is given 2 times"),
    ],
)
def test_bad_labels_are_refused(tiny_llm, labels, message):
    with pytest.raises(InputError, match=message):
        tiny_llm.classify("a", labels)


def test_score_takes_messages_as_context(tiny_llm):
    prompt = tiny_llm.tokenizer.encode(PROMPT, special=True)
    (ended,), (ids,) = tiny_llm.score((HELLO, "Hi<|im_end|>")), tiny_llm.score([(HELLO, [72, 105])])
    assert ended.tokens == [72, 105, IM_END] and ids.token_logprobs == ended.token_logprobs[:2]
    assert ended.logprob == pytest.approx(logprob(tiny_llm, prompt + ended.tokens, len(prompt)), abs=1e-4)
    with pytest.warns(JaxinferWarning, match="apply to chat messages"):
        tiny_llm.score([("a", "b")], template_args={"enable_thinking": False})


@pytest.mark.filterwarnings("ignore:.*has no tools")
def test_render_shows_what_chat_reads(tiny_llm):
    assert tiny_llm.render(HELLO) == PROMPT
    begun, tools = [*HELLO, {"role": "assistant", "content": "Good"}], [{"name": "lamp"}]
    for options in ({"continue_final_message": True}, {"tools": tools}, {"tools": tools, "tool_choice": "none"}):
        (result,) = tiny_llm.chat(begun, SamplingParams(max_tokens=1), **options)
        assert tiny_llm.tokenizer.encode(tiny_llm.render(begun, **options), special=True) == result.prompt_tokens
