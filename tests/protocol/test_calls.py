import pytest

from jaxinfer.errors import InputError, UnsupportedError
from jaxinfer.protocol.calls import chat_call, completion_call
from jaxinfer.sampling_params import SamplingParams


def call(**fields):
    return chat_call({"messages": [{"role": "user", "content": "Hi"}], **fields}, SamplingParams())


@pytest.mark.parametrize("name", ["dry_base", "xtc_threshold", "length_penalty", "request_id", "stream_interval"])
def test_a_field_that_cannot_change_the_answer_by_itself_is_ignored(name):
    assert call(**{name: 1}).ignored == [name]


@pytest.mark.parametrize(
    ("name", "default", "value"),  # the defaults are vLLM's and llama.cpp's
    [
        ("bad_words", [], ["the"]),
        ("use_beam_search", False, True),
        ("truncate_prompt_tokens", None, -1),
        ("allowed_token_ids", None, [0]),
        ("include_stop_str_in_output", False, True),
        ("skip_special_tokens", True, False),
        ("add_special_tokens", False, True),
        ("documents", None, [{"text": "x"}]),
        ("dry_multiplier", 0.0, 0.8),
        ("xtc_probability", 0.0, 0.5),
        ("dynatemp_range", 0.0, 1),
        ("top_n_sigma", -1.0, 1),
        ("lora", [], [{"id": 0, "scale": 1}]),
        ("best_of", 1, 2),
        ("min_length", 0, 5),
        ("reasoning_budget_message", "", "Time to answer."),
        ("template_args", {}, {"enable_thinking": False}),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_unless_it_has_its_default(name, default, value):
    assert call(**{name: default}) == call()
    with pytest.raises(UnsupportedError, match=f"{name} is not supported; "):
        call(**{name: value})


def test_other_engines_names_are_followed():
    asked = call(thinking_token_budget=5, n_cmpl=2, stop_sequences=["x"], enable_thinking=False)
    assert asked.params == SamplingParams(thinking_budget=5, n=2, stop="x")
    assert asked.template_args == {"enable_thinking": False}
    assert call(reasoning_budget_tokens=-1, n=2, best_of=2).params == SamplingParams(n=2)
    assert not completion_call({"prompt": "Hi", "add_special_tokens": True}, SamplingParams()).ignored


def test_a_setting_is_not_lost_to_another_name_for_it():
    assert call(stop=["x"], stop_sequences=[], max_tokens=3, n_predict=-1) == call(stop="x", max_tokens=3)
    assert call(stop=["x"], stopping_strings=["x"], seed=-1, random_seed=4) == call(stop="x", seed=4)
    assert call(max_tokens=3, max_completion_tokens=5) == call(max_tokens=5)
    with pytest.raises(InputError, match="stop_sequences is another name for stop"):
        call(stop=["x"], stop_sequences=["y"])


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrows_the_tools(mode):
    tide, wind = ({"type": "function", "function": {"name": name}} for name in ("tide", "wind"))
    nested = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [wind]}}
    flat = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "wind"}]}
    for choice in (nested, flat):
        assert call(tools=[tide, wind], tool_choice=choice) == call(tools=[wind], tool_choice=mode)
    with pytest.raises(InputError, match="'wind', which is not among the tools"):
        call(tools=[tide], tool_choice=nested)


@pytest.mark.parametrize("name", ["topk", "max_token", "maxTokens", "promt_cache_key", "Seed", "presense_penalty"])
def test_a_misspelt_field_is_refused(name):
    with pytest.raises(InputError, match="did you mean"):
        call(**{name: 1})


@pytest.mark.parametrize("name", ["grammar", "guided_grammar", "structured_outputs"])
def test_a_constraint_is_never_ignored(name):
    with pytest.raises(UnsupportedError, match="use response_format"):
        call(**{name: "x"})


def test_a_forced_call_wins_over_the_response_format():
    form = {"type": "json_object"}
    assert call(response_format=form, tool_choice="required").params == SamplingParams(tool_choice="required")
    assert call(response_format=form, tool_choice="auto").params.json_schema == {"type": "object"}


def test_reasoning_effort_switches_thinking_and_reaches_the_template():
    for effort in "none", "None":
        assert call(reasoning_effort=effort).template_args == {"enable_thinking": False}
    assert call(reasoning_effort="Low").template_args == {"enable_thinking": True, "reasoning_effort": "low"}


def test_strict_and_continue_final_message_are_passed_on():
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {}, "strict": True}}
    assert call(response_format=form).params.strict_schema
    assert not call(response_format=form, tool_choice="required").params.strict_schema
    switches = {"continue_final_message": True, "add_generation_prompt": False}
    assert call(**switches).template_args == switches
