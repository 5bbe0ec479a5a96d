"""A model is what was loaded, whatever becomes of its files."""

import shutil

import pytest

from jaxinfer import LLM, InputError, ModelError, SamplingParams, run_batch
from jaxinfer.engine import startup
from tests.tiny_models import hf_config, hf_weights, write_folder


def retrain(folder):
    weights = hf_weights(hf_config("nanbeige"))
    write_folder(folder, "nanbeige", weights={name: values * 2 for name, values in weights.items()})


def test_prefixes_and_jobs_belong_to_the_loaded_weights(tiny_llm, tiny_folder, tmp_path):
    folder, params = shutil.copytree(tiny_folder, tmp_path / "model"), SamplingParams(max_tokens=1)
    (rows := tmp_path / "rows.txt").write_text("a\nb\n")
    with LLM(folder, progress=False) as llm:
        retrain(folder)
        llm.save_prefix([1] * 64, tmp_path / "prefix")
        run_batch(llm, rows, tmp_path / "out.jsonl", params, limit=1)
        with pytest.raises(InputError, match="the model is different"):
            run_batch(folder, rows, tmp_path / "out.jsonl", params)
        shutil.rmtree(folder)
        assert llm.load_prefix(tmp_path / "prefix") == 64
    assert tiny_llm.load_prefix(tmp_path / "prefix") == 64
    assert run_batch(tiny_llm, rows, tmp_path / "out.jsonl", params).ran == 1


def test_a_model_that_is_replaced_while_it_loads_is_refused(tiny_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    monkeypatch.setattr(startup, "start_engines", lambda *_: retrain(folder))
    with pytest.raises(ModelError, match="changed while the model was being read"):
        LLM(folder, progress=False)


def test_a_damaged_file_that_the_model_does_not_use_stops_nothing(tiny_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    monkeypatch.setattr(startup, "start_engines", lambda *_: [None])
    assert LLM(folder, progress=False).tokenizer.encode("hi") == [104, 105]
