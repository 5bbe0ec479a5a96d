import pytest

from jaxinfer.errors import InputError, UnsupportedError
from jaxinfer.protocol.calls import chat_call
from jaxinfer.sampling_params import SamplingParams


def call(**fields):
    return chat_call({"messages": [{"role": "user", "content": "Hi"}], **fields}, SamplingParams())


@pytest.mark.parametrize("name", ["reasoning_format", "repetition_penalty_range", "top_a", "dry_multiplier"])
def test_another_engines_field_is_no_misspelling(name):
    assert call(**{name: 1}).ignored == [name]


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


@pytest.mark.parametrize(("effort", "thinks"), [("none", False), ("None", False), ("low", True)])
def test_reasoning_effort_switches_thinking(effort, thinks):
    assert call(reasoning_effort=effort).template_args == {"enable_thinking": thinks}
