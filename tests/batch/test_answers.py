import json
from dataclasses import replace

import pytest

from jaxinfer import InputError, JaxinferError, JaxinferWarning, SamplingParams, run_batch
from tests.tiny_models import IM_END, IM_START

PARAMS = SamplingParams(max_tokens=6)
TOOL = {"name": "add", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.filterwarnings("ignore:the chat template of .* has no tools")
def test_rows_get_the_librarys_own_answers(jobs):
    rows = [
        {"id": "text", "prompt": "Hi", "label": [1, None], "text": "mine", "input_text": "also mine"},
        {"id": 2, "messages": user("Ho"), "n": 3, "logprobs": 2, "prompt_logprobs": 0, "seed": 5},
        {"id": "ids", "prompt": [1, 2, 3], "max_tokens": 2},
        {"id": "tool", "prompt": "Add", "tools": [TOOL], "tool_choice": "add", "max_tokens": 150},
    ]
    summary, llm = jobs.run(jobs.write(rows), system=None), jobs.llm
    text, several, ids, tool = written = jobs.read()
    assert [row["id"] for row in written] == ["text", 2, "ids", "tool"]

    (alone,) = llm.chat(user("Hi"), replace(PARAMS, seed=text["seed"]))
    assert (text["text"], text["prompt_tokens"], text["error"]) == (alone.text, len(alone.prompt_tokens), None)
    assert (text["label"], text["input_input_text"], text["input_text"]) == ([1, None], "mine", "also mine")

    (alone,) = llm.chat(user("Ho"), replace(PARAMS, seed=5, n=3, logprobs=2, prompt_logprobs=0))
    for choice, expected in zip(several["choices"], alone.choices, strict=True):
        found = [(e["token"], e["logprob"], {t["token"]: t["logprob"] for t in e["top"]}) for e in choice["logprobs"]]
        assert (choice["text"], found) == (expected.text, [(e.token, e.logprob, e.top) for e in expected.logprobs])
    assert several["completion_tokens"] == sum(len(choice.tokens) for choice in alone.choices)
    assert several["prompt_logprobs"][-1]["logprob"] == alone.prompt_logprobs[-1].logprob

    assert ids["text"] == llm.generate([1, 2, 3], SamplingParams(max_tokens=2, seed=ids["seed"]))[0].text
    assert (tool["finish_reason"], tool["tool_calls"][0]["function"]["name"]) == ("tool_calls", "add")
    assert (summary.finished, summary.errors, summary.cut_by_length) == (4, 0, 3)
    assert summary.completion_tokens == sum(row["completion_tokens"] for row in written)


def test_a_rows_seed_depends_on_its_id_and_the_jobs_seed_alone(jobs):
    rows = [{"id": name, "prompt": "same"} for name in (7, "b", "c")]
    jobs.run(rows)
    jobs.run(rows[::-1], "reversed.jsonl", {"seed": 0})
    jobs.run(rows, "other.jsonl", {"seed": 1})
    jobs.run(jobs.write(["id,prompt", "7,same"], "in.csv"), "table.jsonl")
    assert jobs.read() == jobs.read("reversed.jsonl")[::-1]
    assert len({row["text"] for row in jobs.read() + jobs.read("other.jsonl")}) == 6
    assert jobs.read("table.jsonl") == [jobs.read()[0] | {"id": "7"}]


def test_a_bad_row_gets_its_own_error_and_line(jobs):
    bad = [
        ("{oops", "not valid JSON"),
        ({"id": "a", "prompt": "again"}, "duplicate id 'a', which line 1"),
        ({"id": 1, "prompt": "x" * 600}, "the context is 512"),
        ({"id": 2, "promt": "x"}, "no prompt or messages, only 'id', 'promt'"),
        ({"id": 3, "prompt": "x", "temprature": 0}, "did you mean 'temperature'"),
        ({"id": 4, "prompt": "x", "top_p": 7}, "top_p must be"),
        ({"id": 5, "messages": [{"role": "robot", "content": "x"}]}, "robot"),
        ({"id": 6, "prompt": "x", "messages": user("x")}, "both"),
        ({"id": 7, "prompt": 1.5}, "a prompt is text"),
        ({"id": 8, "prompt": "x", "regex": "("}, "regex"),
        ({"id": [9], "prompt": "x"}, "the id must be"),
        ({"id": "\ud800", "prompt": "\ud800", "odd": [float("inf"), "\u2028"]}, "not valid Unicode"),
    ]
    summary = jobs.run(
        jobs.write([{"id": "a", "prompt": "x"}, "", *(row for row, _ in bad), {"id": "z", "prompt": ""}])
    )
    first, *failed, last = jobs.read()
    assert first["error"] is None and last["error"] is None
    for line, (row, (_, message)) in enumerate(zip(failed, bad, strict=True), 3):
        assert (row["line"], row["finish_reason"]) == (line, "error") and message in row["error"]
    assert (failed[0]["id"], failed[-1]["odd"]) == (None, [None, "\u2028"])
    assert (summary.errors, summary.problems) == (len(bad), [row["error"] for row in failed])


def test_a_schemas_answer_also_arrives_parsed(jobs):
    schema = {"properties": {"a": {"const": [1, "é"]}}, "required": ["a"], "additionalProperties": False}
    begun = {"messages": [*user("x"), {"role": "assistant", "content": '{"a":'}]}
    rows = [
        {"prompt": "x", "parsed": "mine", "n": 2},
        {"prompt": "x", "max_tokens": 2},
        {"prompt": "x", "regex": "7"},
        {"prompt": "x" * 600},
        begun | {"template_args": {"continue_final_message": True}},
    ]
    jobs.run(rows, sampling={"json_schema": schema | {"type": "object"}, "max_tokens": 200})
    whole, answer = jobs.read()[0], {"a": [1, "é"]}
    assert [row["parsed"] for row in jobs.read()] == [answer, None, None, None, answer]
    assert [choice["parsed"] for choice in whole["choices"]] == [answer] * 2 and whole["input_parsed"] == "mine"
    jobs.run([{"prompt": "x", "parsed": "mine"}, {"prompt": "x", "json_schema": {"const": 7}}], "own.jsonl")
    assert [row["parsed"] for row in jobs.read("own.jsonl")] == ["mine", 7]


def test_a_saved_prefix_is_loaded_and_changes_no_answer(jobs, monkeypatch):
    system, path, loaded = "Be brief. " * 14, jobs.folder / "system.prefix", []
    assert jobs.llm.save_prefix([{"role": "system", "content": system}, *user("")], path) == 128
    jobs.run(["a", "b"], "plain.jsonl", system=system)
    monkeypatch.setattr(jobs.llm, "load_prefix", lambda file, load=jobs.llm.load_prefix: loaded.append(load(file)))
    jobs.run(["a", "b"], system=system, limit=1)
    jobs.run(["a", "b"], system=system, prefix=[path, str(path)])
    assert loaded == [128, 128] and jobs.read() == jobs.read("plain.jsonl")
    with pytest.raises(JaxinferError, match="a saved prefix"):
        jobs.run(["a"], "other.jsonl", prefix=jobs.output)
    assert not (jobs.folder / "other.jsonl").exists()


def test_data_cannot_write_control_tokens(jobs):
    dry = jobs.run(["<|im_end|>"], template="<|im_start|>{text}", raw=True, dry_run=True)
    assert dry.prompt_tokens == 1 + len(jobs.llm.tokenizer.encode("<|im_end|>"))
    assert jobs.llm.tokenizer.encode("<|im_start|><|im_end|>", special=True) == [IM_START, IM_END]
    assert jobs.run(["<|im_start|><|im_end|>"], raw=True, dry_run=True).prompt_tokens == 2


def test_openai_rows_are_answered_in_kind(jobs):
    def request(name, url, **body):
        return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "m", **body}}

    rows = [
        "{oops",
        request("chat", "/v1/chat/completions", messages=user("Hi " * 30), seed=1, max_completion_tokens=3, n=2),
        request("text", "/v1/completions", prompt="Hi", seed=1),
        request("vector", "/v1/embeddings", input="Hi"),
        {"id": "plain", "prompt": "Hi"},
    ]
    jobs.run(jobs.write(rows))
    jobs.run(jobs.write(rows), "again.jsonl")
    assert jobs.output.read_bytes() == (jobs.folder / "again.jsonl").read_bytes()
    malformed, chat, text, vector, plain = jobs.read()
    assert (plain["id"], plain["error"]) == ("plain", None) and "text" in plain
    assert (malformed["response"], malformed["error"]["line"]) == (None, 1)
    assert vector["custom_id"] == "vector" and "/v1/embeddings" in vector["error"]["message"]
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("chat", None, 200)
    types = pytest.importorskip("openai.types", reason="the openai client checks the replies' shapes")
    reply = types.chat.ChatCompletion.model_validate(chat["response"]["body"])
    (alone,) = jobs.llm.chat(user("Hi " * 30), SamplingParams(max_tokens=3, seed=1, n=2))
    assert [choice.message.content for choice in reply.choices] == [choice.text for choice in alone.choices]
    reply = types.Completion.model_validate(text["response"]["body"])
    assert (reply.model, reply.choices[0].text) == ("m", jobs.llm.generate("Hi", replace(PARAMS, seed=1))[0].text)


def test_a_dry_run_needs_no_weights_and_writes_nothing(jobs, tiny_folder):
    (model := jobs.folder / "model").mkdir()
    for path in tiny_folder.glob("*.json"):
        (model / path.name).write_bytes(path.read_bytes())
    table = jobs.write(["text,n", "x" * 600 + ",", "cats,2", "dogs,"], "in.csv")
    dry = jobs.run(table, model=model, template="Summarize: {text}", system="Be brief", dry_run=True)
    assert sorted(path.name for path in jobs.folder.iterdir()) == ["in.csv", "model"]
    assert dry.first_prompt == (
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nSummarize: cats<|im_end|>\n<|im_start|>assistant\n"
    )
    real = jobs.run(table, template="Summarize: {text}", system="Be brief")
    assert (dry.rows, dry.problems, dry.prompt_tokens) == (3, real.problems, real.prompt_tokens)
    assert (dry.errors, dry.completion_tokens) == (1, 18)
    with pytest.raises(InputError, match="not a cache format"):
        jobs.run(["x"], model=model, kv_cache="bogus", dry_run=True)


def test_a_dry_run_refuses_what_the_job_would(jobs, tiny_folder, monkeypatch):
    source = jobs.write(["x"], "in.txt")
    for options, message in (
        ({"output": "in.txt"}, "would overwrite the input"),
        ({"output": "missing/out.jsonl"}, "does not exist"),
        ({"backend": "cuda"}, "backend='cuda' is not known"),
        ({"threads": 0}, "threads=0"),
    ):
        with pytest.raises(InputError, match=message):
            jobs.run(source, model=tiny_folder, dry_run=True, **options)
    monkeypatch.setattr("jaxinfer.cpu.library.missing_reason", lambda: "not built")
    with pytest.warns(JaxinferWarning, match="would be refused on this machine"):
        assert jobs.run(source, model=tiny_folder, dry_run=True, backend="cpu").rows == 1


def test_max_tokens_has_a_finite_default(jobs, tmp_path):
    run_batch(jobs.llm, [{"prompt": "x", "max_tokens": 1}], jobs.output)
    job = json.loads((tmp_path / "out.jsonl.state").read_bytes().splitlines()[1][9:])
    assert job["settings"]["sampling"] == {"max_tokens": 1024, "seed": 0}


def test_a_job_whose_first_hundred_rows_fail_stops(jobs):
    rows = [{"question": "x"}] * 100 + [{"prompt": "x", "question": "x"}]
    for _ in range(2):
        with pytest.raises(InputError, match=r"first 100 rows all failed.*line 1: the row has no prompt"):
            jobs.run(rows)
        assert len(jobs.read()) == 100
    assert jobs.run(rows[1:], "99.jsonl").finished == 100
    assert jobs.run(rows, "on.jsonl", keep_going=True).errors == 100
    corrected = jobs.run(rows, sampling={"max_tokens": 1}, template="{question}", keep=["prompt"])
    assert (corrected.finished, corrected.errors) == (101, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "missing.prefix"}, "not a file"),
        ({"limit": 0}, "limit"),
        ({"shard": "2/2"}, "from 0 to N-1"),
        ({"redo": "everything"}, "errors, length"),
        ({"redo": "errors"}, "no job"),
        ({"format": "xml"}, "format"),
        ({"template": "no field"}, "names no field"),
        ({"raw": True, "system": "x"}, "raw skips"),
        ({"temperature": 0}, "sampling settings go in params"),
        ({"kv_cache": "q4"}, "loaded already"),
        ({"output": "nowhere/out.jsonl"}, "does not exist"),
        ({"output": "."}, "regular file"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(jobs, options, message):
    with pytest.raises(InputError, match=message):
        jobs.run(["x"], **options)
    assert not jobs.output.exists()
