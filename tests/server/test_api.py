"""The official client against a real server."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from jaxinfer import SamplingParams
from tests.server.serving import serving, wait_for

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_llm):
    with serving(tiny_llm, defaults=SamplingParams(seed=7, max_tokens=12)) as server:
        yield server


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("owner/anything").id == "tiny"
    assert server.send("/health", method="GET")[:2] == (200, '{"status": "ok"}')


def test_chat_gives_the_librarys_answer(server, tiny_llm):
    joined = [{"role": "user", "content": "H\ni"}]
    (expected,) = tiny_llm.chat(joined, SamplingParams(seed=7, max_tokens=9, n=3, logprobs=2, top_k=20))
    parts = [{"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}]
    reply = server.chat(parts, max_completion_tokens=9, n=3, logprobs=True, top_logprobs=2, extra_body={"top_k": 20})
    type(reply).model_validate(reply.to_dict())
    assert len({choice.message.content for choice in reply.choices}) == 3
    for index, (choice, own) in enumerate(zip(reply.choices, expected.choices, strict=True)):
        assert (choice.index, choice.message.content, choice.finish_reason) == (index, own.text, own.finish_reason)
        for entry, logprob in zip(choice.logprobs.content, own.logprobs, strict=True):
            assert (bytes(entry.bytes), entry.logprob) == (
                tiny_llm.tokenizer.token_bytes(logprob.token),
                logprob.logprob,
            )
            assert [top.logprob for top in entry.top_logprobs] == list(logprob.top.values())
    written = sum(len(choice.tokens) for choice in expected.choices)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(expected.prompt_tokens), written)


def test_a_chat_stream_adds_up_to_the_whole_reply(server):
    options = {"n": 2, "logprobs": True, "top_logprobs": 1}
    whole = server.chat(**options)
    *chunks, last = server.chat(stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage) == ([], whole.usage)
    for chunk in chunks:
        type(chunk).model_validate(chunk.to_dict())
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [entry for part in parts if part.logprobs for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert server.send("/v1/chat/completions", {"messages": HI, "stream": True})[1].endswith("\n\ndata: [DONE]\n\n")


def test_completions_take_several_prompts_and_stream(server, tiny_llm):
    prompts = ["One", "Two"]
    results = tiny_llm.generate(prompts, SamplingParams(seed=7, max_tokens=12, n=2))
    expected = [choice.text for result in results for choice in result.choices]
    assert [choice.text for choice in server.complete(prompts, n=2).choices] == expected
    assert server.complete(results[1].prompt_tokens).choices[0].text == expected[2]
    streamed = [""] * 4
    for chunk in server.complete(prompts, n=2, stream=True, echo=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [prompts[index // 2] + text for index, text in enumerate(expected)]


def test_echo_scores_the_prompt(server, tiny_llm):
    prompt = "né the<|im_end|>x"
    (choice,) = server.complete(prompt, echo=True, logprobs=1, max_tokens=0).choices
    ids = tiny_llm.tokenizer.encode(prompt, special=True)
    assert choice.text == prompt
    assert choice.logprobs.tokens == ["n", "bytes:\\xc3", "bytes:\\xa9", " the", "<|im_end|>", "x"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 6, 16]
    assert choice.logprobs.token_logprobs == [None, *tiny_llm.score([(ids[:1], ids[1:])])[0].token_logprobs]
    (choice,) = server.complete("ab", echo=True, logprobs=0, extra_body={"choices": ["cd"]}).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == ("abcd", list("abcd"), [0, 1, 2, 3])
    assert choice.logprobs.top_logprobs[3] == {"d": choice.logprobs.token_logprobs[3]}


def test_schemas(server):
    class Verdict(pydantic.BaseModel):
        label: Literal["good", "bad"]
        sure: bool

    parse = server.client.chat.completions.parse
    assert isinstance(
        parse(model="m", messages=HI, response_format=Verdict, max_tokens=400).choices[0].message.parsed, Verdict
    )
    with pytest.raises(openai.LengthFinishReasonError):
        parse(model="m", messages=HI, response_format=Verdict, max_tokens=3)
    assert server.chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "temperature must be"),
        ({"extra_body": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"extra_body": {"chat_template": "template.jinja"}}, "--chat-template"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"n": 1000}, "at once"),
        ({"content": []}, "non-empty list"),
        (
            {"content": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
            "text only",
        ),
        ({"content": "x" * 600}, "the context is 512"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "word"}}}}, "type cannot be"),
        ({"tool_choice": "required"}, "no tools"),
    ],
)
def test_mistakes_get_openai_errors(server, options, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        server.chat(stream=stream, **options)
    assert refusal.value.type == "invalid_request_error"
    assert (refusal.value.code == "context_length_exceeded") == ("context" in cause)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_no_value_of_a_field_crashes_a_request(server, path):
    base = {"messages": HI} if "chat" in path else {"prompt": "Hi"}
    fields = [*base, "stream", "stream_options", "response_format", "logprobs", "max_tokens", "tools", "tool_choice"]
    for field in [*fields, "reasoning_effort", "logit_bias", "stop", "echo", "best_of", "model"]:
        for value in (None, 1.5, "\ud800", [], [None], [[-1]], {"type": []}, [{"role": 1}], True):
            status, text, _ = server.send(path, {**base, "max_tokens": 1, field: value})
            assert status == 200 or (status == 400 and json.loads(text)["error"]["message"]), (field, value)


def test_extreme_sampling_values_mean_what_their_limits_do(server):
    greedy = server.complete("abc", temperature=0).choices[0].text
    assert server.complete("abc", temperature=1, top_p=0, stop="").choices[0].text == greedy
    # The bias makes the one repeated token's logit positive, and the penalty then divides it by next to nothing.
    rewarded = server.complete("a", extra_body={"repetition_penalty": 1e-300, "logit_bias": [[97, 20], [98, 100]]})
    assert rewarded.choices[0].text == "a" * 12


def test_settings_that_allow_no_token_are_the_requests_fault(server):
    body = {"prompt": "Hi", "regex": "aa", "logit_bias": [[97, False]]}
    status, text, _ = server.send("/v1/completions", body)
    assert status == 400 and "logit_bias bans every token" in text
    assert "invalid_request_error" in server.send("/v1/completions", body | {"stream": True})[1]


def test_an_overflow_has_the_words_that_langchain_and_litellm_look_for(server):
    with pytest.raises(openai.BadRequestError, match=r"prompt is too long.*exceeds the available context size"):
        server.chat("x" * 600)


def test_other_engines_fields_are_followed_or_reported(server, caplog):
    plain = server.chat(extra_body={"repetition_penalty": 3, "max_tokens": 5}).choices[0].message
    assert server.chat(extra_body={"repeat_penalty": 3, "n_predict": 5, "xtc": 1}).choices[0].message == plain
    assert "'xtc', which is not known" in caplog.text


def test_each_request_is_logged_with_its_cached_tokens(server, caplog):
    server.complete("log " * 40)
    with caplog.at_level(logging.INFO, "jaxinfer.server"):
        reply = server.complete("log " * 40, extra_body=ENDLESS)
        wait_for(lambda: "128 cached" in caplog.text)
    assert reply.usage.prompt_tokens_details.cached_tokens == 128
    speed = r"[\d.]+ tokens/s"
    generated = rf"generated 12 tokens, {speed}, \d\.\d\d tokens/step"
    assert re.search(rf"prompt 160 tokens, 128 cached, {speed} \| {generated} \| length", caplog.text)


def test_32_clients_get_their_solo_answers_and_leak_nothing(server):
    def options(client):
        extra = {"regex": "[a-z]{20}"} if client % 3 == 0 else {"repetition_penalty": 1 + client / 50}
        content = "A shared start. " * (client % 7) + str(client)
        return {"content": content, "seed": client, "max_tokens": 30, "logprobs": True, "extra_body": extra}

    def visit(client):
        if client % 8 == 1:
            with server.chat(stream=True, max_tokens=450, extra_body=ENDLESS) as stream:
                next(stream)
        elif client % 8 == 3:
            server.begin("/v1/completions", {"prompt": "x", "max_tokens": 500, **ENDLESS}).close()
        elif client % 8 == 5:
            assert server.send("/v1/chat/completions", b'{"messages": [')[0] == 400
        if client % 2:
            return "".join(
                chunk.choices[0].delta.content or "" for chunk in server.chat(stream=True, **options(client))
            )
        return server.chat(**options(client)).choices[0]

    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(visit, range(32)))
    server.assert_idle()
    for client, answer in enumerate(together):
        solo = server.chat(**options(client)).choices[0]
        assert answer == (solo.message.content if client % 2 else solo)
