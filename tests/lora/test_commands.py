"""Adapters in batch jobs, on the command line and in the server."""

import json
import shutil
from pathlib import Path

import openai
import pytest

from jaxinfer import InputError, JaxinferWarning, SamplingParams, cli, errors, run_batch
from jaxinfer.cli.options import ModelFlags
from tests.lora.fixtures import trained
from tests.server.serving import serving

NAMES = [None, "all", "some"]
PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
ROWS = [{"prompt": "Once", "lora": name} for name in NAMES]
# ROWS with PARAMS and raw=True on the tiny model with both adapters, stopped after the first.
STORED_JOB = Path(__file__).parents[1] / "data" / "batch" / "version-2-lora"


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.fixture(scope="module")
def texts(named):
    """By adapter."""
    found = {name: named.generate("Once", SamplingParams.from_dict({"lora": name}, PARAMS))[0].text for name in NAMES}
    assert len(set(found.values())) == 3
    return found


@pytest.fixture(scope="module")
def folders(adapters, tmp_path_factory):
    parent = tmp_path_factory.mktemp("adapters")
    for name, adapter in adapters.items():
        adapter.save(parent / name)
    return {name: str(parent / name) for name in adapters}


def test_each_row_of_a_job_chooses_its_adapter(named, texts, tmp_path):
    run_batch(named, ROWS, tmp_path / "own", PARAMS, raw=True)
    assert [row["text"] for row in read(tmp_path / "own")] == list(texts.values())

    calls = [
        {"custom_id": name, "url": "/v1/completions", "body": {"model": name, "prompt": "Once"}} for name in NAMES[1:]
    ]
    run_batch(named, calls, tmp_path / "openai", PARAMS)
    assert [row["response"]["body"]["choices"][0]["text"] for row in read(tmp_path / "openai")] == [
        texts["all"],
        texts["some"],
    ]

    run_batch(named, ROWS, tmp_path / "labels", SamplingParams(lora="some"), labels=["x", "y"], raw=True)
    want = [named.classify("Once", ["x", "y"], lora=name)[0].probabilities for name in ("some", "all", "some")]
    assert [row["probabilities"] for row in read(tmp_path / "labels")] == want


def test_an_openai_row_names_an_adapter_or_the_base_model(named, tiny_llm, tiny_folder, texts, tmp_path):
    models = ["all", tiny_folder.name, str(tiny_folder), None, "al", ["all"]]
    calls = [{"custom_id": str(i), "body": {"model": model, "prompt": "Once"}} for i, model in enumerate(models)]

    def answers(rows):
        return [row["response"]["body"]["choices"][0]["text"] for row in rows]

    run_batch(named, calls, tmp_path / "named", SamplingParams.from_dict({"lora": "some"}, PARAMS))
    rows = read(tmp_path / "named")
    assert answers(rows[:4]) == [texts[name] for name in ("all", None, None, "some")]
    assert all(f"choose among '{tiny_folder.name}', 'all', 'some'" in row["error"]["message"] for row in rows[4:])
    run_batch(tiny_llm, calls[:5], tmp_path / "plain", PARAMS)
    assert answers(read(tmp_path / "plain")) == [texts[None]] * 5


@pytest.mark.parametrize(
    ("last", "default", "warns"),
    [
        ({"prompt": "a", "adapter": "all"}, None, True),
        ({"prompt": "a"}, "all", False),
        ({"prompt": "a", "lora": "all"}, None, False),
        ({"custom_id": "a", "body": {"model": "all", "prompt": "a"}}, None, False),
    ],
)
def test_a_job_warns_if_nothing_chooses_an_adapter(named, last, default, warns, tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(errors, "_warned", set())
    run_batch(named, [{"prompt": "b"}, last], tmp_path / "out", SamplingParams(lora=default), dry_run=True)
    assert any("no row chooses an adapter" in str(each.message) for each in recwarn) == warns


def test_without_named_adapters_the_column_stays_data(tiny_llm, texts, tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    with pytest.warns(JaxinferWarning, match="'lora' is carried through as data"):
        run_batch(tiny_llm, ROWS, tmp_path / "out", PARAMS, raw=True)
    assert [(row["text"], row["lora"]) for row in read(tmp_path / "out")] == [(texts[None], name) for name in NAMES]
    with pytest.raises(InputError, match="no adapter named 'all'"):
        run_batch(tiny_llm, ROWS, tmp_path / "other", SamplingParams(lora="all"))


@pytest.mark.filterwarnings("ignore:the job began with")
def test_a_job_resumes_only_with_its_own_adapters(named, tiny_folder, adapters, texts, tmp_path):
    shutil.copytree(STORED_JOB, tmp_path, dirs_exist_ok=True)
    job = ROWS, tmp_path / "out.jsonl", PARAMS
    for lora, message in [
        (adapters | {"some": trained(adapters["some"], 3)}, "'some' is different"),
        (None, "adapters"),
    ]:
        with pytest.raises(InputError, match=message):
            run_batch(tiny_folder, *job, raw=True, lora=lora)
    assert run_batch(named, *job, raw=True).ran == 2
    assert [row["text"] for row in read(tmp_path / "out.jsonl")] == list(texts.values())


def test_a_job_without_an_adapter_does_not_resume_with_one(tiny_llm, tiny_folder, adapters, tmp_path):
    run_batch(tiny_llm, ["a", "b"], tmp_path / "out", PARAMS, limit=1)
    with pytest.raises(InputError, match="the adapter is new"):
        run_batch(tiny_folder, ["a", "b"], tmp_path / "out", PARAMS, lora=adapters["all"])


def test_the_flags(tiny_folder, named, folders, texts, capsys):
    flags = [str(tiny_folder), *(f"--lora={name}={folder}" for name, folder in folders.items())]
    settings = ["--raw", "--temperature", "0", "--max-tokens", "6", "--ignore-eos", "--json"]
    assert cli.main(["generate", *flags, "Once", "--use-lora", "some", *settings]) == 0
    assert json.loads(capsys.readouterr().out)["choices"][0]["text"] == texts["some"]
    assert cli.main(["plan", *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["lora_bytes"] == named.plan.lora_bytes > 0
    for command, more, message in [
        ("chat", ["--use-lora", "sql"], "--lora sql=ADAPTER"),
        ("generate", ["hi", "--lora", folders["all"]], "need names"),
        ("generate", ["hi", "--lora", "all=x"], "twice"),
        ("serve", ["--use-lora", "all"], "as its model"),
        ("serve", ["--alias", "all"], "the base model's name"),
        ("plan", ["--memory", "8GiB", "--devices", "2"], "use replicas"),
    ]:
        assert cli.main([command, *flags, *more]) == 1
        assert message in capsys.readouterr().err


def test_a_path_may_have_an_equals_sign(tmp_path):
    (folder := tmp_path / "lr=0.01").mkdir()
    assert ModelFlags(lora=[str(folder)]).given() == {"lora": str(folder)}
    assert ModelFlags(lora=[f"run={folder}"]).given() == {"lora": {"run": str(folder)}}


def test_the_server_offers_each_adapter_as_a_model(named, folders, texts):
    messages, greedy = [{"role": "user", "content": "Once"}], {"temperature": 0}
    with serving(named, defaults=PARAMS, pooling="mean") as server:

        def post(path, **body):
            status, text, _ = server.send(path, body)
            return status, json.loads(text)

        assert [model.id for model in server.client.models.list()] == ["tiny", "all", "some"]
        for name in NAMES:
            model, params = name or "tiny", SamplingParams.from_dict({"lora": name}, PARAMS)
            _, completion = post("/v1/completions", model=model, prompt="Once", lora=[])
            assert (completion["model"], completion["choices"][0]["text"]) == (model, texts[name])
            answers = [
                post("/v1/chat/completions", model=model, messages=messages)[1]["choices"][0]["message"]["content"],
                post("/v1/responses", model=model, input="Once")[1]["output"][0]["content"][0]["text"],
                post("/v1/messages", model=model, messages=messages, max_tokens=6, **greedy)[1]["content"][0]["text"],
            ]
            assert answers == [named.chat(messages, params)[0].text] * 3
            vector = post("/v1/embeddings", model=model, input="Once")[1]["data"][0]["embedding"]
            assert vector == pytest.approx(named.embed("Once", pooling="mean", lora=name)[0], abs=1e-7)
        with pytest.raises(openai.NotFoundError, match="choose among 'tiny', 'all', 'some'"):
            server.client.chat.completions.create(model=folders["all"], messages=messages)
        for field in "lora", "lora_path":
            status, reply = post("/v1/completions", prompt="Once", **{field: folders["all"]})
            assert status == 400 and "give that name as the model" in reply["error"]["message"]
