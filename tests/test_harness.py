import importlib
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jaxinfer import InputError, JaxinferWarning, SamplingParams, UnsupportedError
from tests.tiny_models import IM_END

pytest.importorskip("lm_eval", reason="lm-evaluation-harness comes with the eval extra")
JaxinferLM = importlib.import_module("jaxinfer.harness").JaxinferLM

DOCUMENTS = [
    {"question": "Sky?", "choices": ["blue", "x"], "answer": 0, "text": "the sky is blue. " * 12},
    {"question": "Grass?", "choices": ["q", "green"], "answer": 0, "text": "short"},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def logprob(llm, ids, scored):
    """Of the last `scored` ids, from the logits and in float64."""
    logits = llm.logits(ids[:-1]).astype(np.float64)[-scored:]
    return float((logits[range(scored), ids[-scored:]] - np.logaddexp.reduce(logits, axis=1)).sum())


def test_the_harness_runs_every_kind_of_task(tiny_llm, tiny_folder, tmp_path):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(document) + "\n" for document in DOCUMENTS))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}}}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test", **data, **task}))
    command = [sys.executable, "-m", "jaxinfer.harness", "--model", "jaxinfer", "--model_args"]
    command += [
        f"pretrained={tiny_folder},context=512,max_length=64",
        "--log_samples",
        "--output_path",
        tmp_path / "out",
    ]
    command += ["--tasks", ",".join(str(tmp_path / f"{name}.yaml") for name in TASKS)]
    offline = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run(command, check=True, env=os.environ | offline, cwd=Path(__file__).parents[1])

    def responses(name):
        (path,) = tmp_path.glob(f"out/*/samples_{name}_*.jsonl")
        return [json.loads(line)["filtered_resps"] for line in path.read_bytes().splitlines()]

    (path,) = tmp_path.glob("out/*/results_*.json")
    results, encode, right, total = json.loads(path.read_bytes())["results"], tiny_llm.tokenizer.encode, 0, 0
    for document, chosen, read, written in zip(DOCUMENTS, *map(responses, TASKS), strict=True):
        context = document["question"]
        wholes = [encode(f"{context} {choice}") for choice in document["choices"]]
        expected = [logprob(tiny_llm, ids, len(ids) - len(encode(context))) for ids in wholes]
        assert [float(score) for score, _ in chosen] == pytest.approx(expected, abs=1e-3)
        right += np.argmax(expected) == document["answer"]

        ids = [IM_END, *encode(document["text"])]
        windows = [(start, min(start + 64, len(ids))) for start in range(1, len(ids), 64)]
        expected = sum(logprob(tiny_llm, ids[max(0, end - 65) : end], end - start) for start, end in windows)
        assert float(read[0]) == pytest.approx(expected, abs=1e-2)
        total += expected

        assert written == [tiny_llm.generate(context, SamplingParams(max_tokens=8, temperature=0, stop="\n"))[0].text]
    size = sum(len(document["text"]) for document in DOCUMENTS)
    assert results["choose"]["acc,none"] == right / 2
    assert results["read"]["bits_per_byte,none"] == pytest.approx(-total / size / math.log(2), rel=1e-4)


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def test_a_long_context_loses_its_start_with_a_warning(tiny_llm, monkeypatch):
    monkeypatch.setattr("jaxinfer.errors._warned", set())
    model = JaxinferLM(tiny_llm, max_length=8)
    with pytest.warns(JaxinferWarning, match="max_length=8"):
        cut, empty = model.loglikelihood(requests(("0123456789", "xy"), ("", "xy")))
    assert cut[0] == pytest.approx(logprob(tiny_llm, list(b"3456789xy"), 2), abs=1e-4)
    assert empty[0] == pytest.approx(logprob(tiny_llm, [IM_END, *b"xy"], 2), abs=1e-4)
    with pytest.raises(InputError, match="longer than max_length"):
        model.loglikelihood(requests(("a", "x" * 9)))


def test_repeated_samples_differ_and_a_second_run_gives_them_again(tiny_llm):
    repeated = requests(*[("Hi", {"until": [], "do_sample": True, "temperature": 1.0, "max_gen_toks": 8})] * 3)
    first = JaxinferLM(tiny_llm).generate_until(repeated)
    assert len(set(first)) == 3 and JaxinferLM(tiny_llm).generate_until(repeated) == first
    assert JaxinferLM(tiny_llm, seed=1).generate_until(repeated) != first


def test_stop_strings_wait_for_the_end_of_the_reasoning(tiny_llm):
    forced = requests(("Hi", {"until": ["."], "choices": ["Hm.</think> Yes. No"]}))
    assert JaxinferLM(tiny_llm, think_end_token="</think>").generate_until(forced) == ["Yes"]
    assert JaxinferLM(tiny_llm).generate_until(forced) == ["Hm"]


def test_a_chat_may_end_in_the_start_of_its_answer(tiny_llm):
    model, asked = JaxinferLM(tiny_llm), [{"role": "user", "content": "Hi"}]
    assert model.apply_chat_template(asked) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    begun = model.apply_chat_template([*asked, {"role": "assistant", "content": "So"}], add_generation_prompt=False)
    assert begun == model.apply_chat_template(asked) + "So"


def test_trust_remote_code_is_accepted_and_beam_search_is_not(tiny_llm):
    model = JaxinferLM(tiny_llm, trust_remote_code=True)
    with pytest.raises(UnsupportedError, match="num_beams"):
        model.generate_until(requests(("Hi", {"until": [], "num_beams": 4})))
