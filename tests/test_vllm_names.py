import asyncio
import re

import pytest

from jaxinfer import LLM, InputError, JaxinferWarning, SamplingParams
from tests.test_doc_examples import text_of
from tests.test_llm import GREEDY, HELLO


def test_a_vllm_script_runs(tiny_llm):
    (ours,) = tiny_llm.chat(HELLO, GREEDY)
    (output,) = tiny_llm.chat(messages=HELLO, sampling_params=GREEDY, chat_template_kwargs={})
    assert (output.outputs[0].token_ids, output.prompt_token_ids) == (ours.tokens, ours.prompt_tokens)
    assert tiny_llm.generate(prompts=ours.prompt_tokens, sampling_params=GREEDY)[0].outputs == ours.choices
    assert asyncio.run(tiny_llm.achat(messages=HELLO, sampling_params=GREEDY))[0].outputs == ours.choices
    with pytest.warns(JaxinferWarning, match="without a dict"):
        tiny_llm.generate({"prompt_token_ids": [1]})
    for twice in (
        lambda: tiny_llm.generate("a", GREEDY, sampling_params=GREEDY),
        lambda: LLM("m", context=8, max_model_len=9),
    ):
        with pytest.raises(InputError, match="only one"):
            twice()
    with pytest.raises(TypeError, match="wobble"):
        tiny_llm.generate("a", wobble=1)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("max_model_len", "context"),
        ("max_num_seqs", "max_batch"),
        ("tensor_parallel_size", "devices"),
        ("data_parallel_size", "replicas"),
        ("enable_prefix_caching", "prefix_cache"),
    ],
)
def test_an_option_reaches_ours(tiny_folder, theirs, ours):
    with pytest.raises(InputError, match=f"{ours}=-3"):
        LLM(model=tiny_folder, **{theirs: -3})


def test_every_keyword_that_the_page_calls_an_error_is_one(tiny_llm):
    calls = {
        "Options": lambda **k: LLM("m", **k),
        "Calls": lambda **k: tiny_llm.chat([], **k),
        "Sampling": SamplingParams,
    }
    for heading, call in calls.items():
        section = text_of("docs/guide/vllm.md").split(f"## {heading}\n")[1].split("\n## ")[0]
        names = re.findall(r"`(\w+)=`", " ".join(re.findall(r"^\|([^|]*)\|.*\| Error \|$", section, re.MULTILINE)))
        assert names
        for name in names:
            with pytest.raises(InputError, match=f"{name} is vLLM's; "):
                call(**{name: 1})
