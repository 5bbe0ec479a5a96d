import dataclasses
import json
from collections.abc import Callable

import numpy as np
import pydantic
import pytest

from jaxinfer.errors import InputError
from jaxinfer.sampling_params import FIELD_NAMES, SamplingParams


def test_unset_values_take_the_models_defaults_then_ours():
    params = SamplingParams(top_p=0.5).resolved({"temperature": 0.6, "top_p": 0.9})
    assert (params.temperature, params.top_k, params.top_p, params.min_p) == (0.6, 40, 0.5, 0.05)
    assert params.resolved() == params
    assert len({SamplingParams().resolved().seed for _ in range(4)}) > 1


def test_settings_are_frozen_hashable_copies():
    schema = {"type": "string"}
    params = SamplingParams(stop="x", json_schema=schema, logit_bias={"5": 1}, top_k=np.int64(3), seed=2.0)
    schema["type"] = "number"
    assert params == SamplingParams(stop=["x"], json_schema='{"type": "string"}', logit_bias={5: 1.0}, top_k=3, seed=2)
    assert params in {params}
    assert SamplingParams.from_dict(json.loads(json.dumps(params.to_dict()))) == params
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.n = 2


def test_what_other_clients_send_for_stops_and_biases():
    assert SamplingParams(stop="", logit_bias=[]) == SamplingParams(stop=[""]) == SamplingParams()
    assert SamplingParams(stop=["", "x"]).stop == ("x",)
    assert SamplingParams(logit_bias=[[5, 1], [6, False], [5, 0.5]]).logit_bias == {5: 1.5, 6: -np.inf}


def test_a_dict_changes_only_what_it_names():
    base = SamplingParams(max_tokens=9, temperature=0.1)
    assert SamplingParams.from_dict({"temperature": 0, "max_tokens": None}, base).to_dict() == {
        "max_tokens": 9,
        "temperature": 0,
    }


def test_a_dicts_form_of_answer_replaces_the_default_one():
    base = SamplingParams(regex="a")
    assert SamplingParams.from_dict({"choices": ["b"]}, base) == SamplingParams(choices=["b"])
    assert SamplingParams.from_dict({"tool_choice": "required"}, base) == SamplingParams(tool_choice="required")
    assert SamplingParams.from_dict({"tool_choice": "auto", "choices": None}, base) == base


@pytest.mark.parametrize(
    ("wrong", "meant"), [("temprature", "temperature"), ("Top-P", "top_p"), ("max_new_tokens", "max_tokens")]
)
def test_a_misspelt_field_is_reported(wrong, meant):
    with pytest.raises(InputError, match=f"'{wrong}'.*did you mean '{meant}'"):
        SamplingParams.from_dict({wrong: 1})


@pytest.mark.parametrize("name", FIELD_NAMES)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -(10**400), [[]], b"x", object()])
def test_every_field_refuses_nonsense(name, value):
    with pytest.raises(InputError, match=name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 0},
        {"temperature": "0.5"},
        {"top_p": -0.1},
        {"regex": ""},
        {"logit_bias": [[1, 2, 3]]},
        {"logit_bias": [[1, True]]},
        {"top_k": 1.5},
        {"n": True},
        {"logprobs": 21},
        {"choices": "yes"},
        {"logit_bias": {"the": 1}},
        {"min_tokens": 3, "max_tokens": 2},
        {"regex": "a", "choices": ["a"]},
        {"json_schema": {"name": "as OpenAI wraps it", "schema": {"type": "null"}}},
        {"json_schema": pydantic.create_model("NotData", call=(Callable, ...))},
    ],
)
def test_bad_values_name_their_field(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        SamplingParams(**settings)
