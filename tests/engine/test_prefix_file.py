import json
import random
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from jax.nn import log_softmax

from jaxinfer import LLM, InputError, SamplingParams
from tests.engine.checks import scheduling
from tests.models.test_families import DATA
from tests.tiny_models import GOLDEN

PARAMS = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
MODEL = GOLDEN / "qwen2-q4_0.gguf"
DOCUMENT = [(7 * i) % 251 for i in range(150)]
# Version 1 as it was first written: DOCUMENT on MODEL, with kv_cache="q4" and the CPU kernels.
FIXTURE = Path(__file__).parents[1] / "data" / "prefix" / "version-1.prefix"


@pytest.fixture(scope="module")
def q4():
    with LLM(MODEL, kv_cache="q4", progress=False) as llm:
        yield llm


@pytest.mark.parametrize("name", ["tiny_llm", "q4", "mixed_llm"])
def test_a_loaded_prefix_gives_the_same_answer_without_the_work(request, name, tmp_path):
    llm = request.getfixturevalue(name)
    with scheduling(llm):
        (cold,) = llm.generate(DOCUMENT, PARAMS)
        assert llm.save_prefix(DOCUMENT, tmp_path / "saved") == 128
    with scheduling(llm) as scheduler:
        llm.generate([[9] * 200, DOCUMENT[:70]], PARAMS)  # other pages are overwritten, and the first is known
        scheduler.store.idle_limit = 1
        assert llm.load_prefix(tmp_path / "saved") == 128
        (warm,) = llm.generate(DOCUMENT, PARAMS)
    assert (warm.cached_tokens, warm.choices) == (128, cold.choices)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


@pytest.mark.filterwarnings("ignore:a prefix is kept in pages")
def test_a_prefix_shorter_than_a_page_loads_as_nothing_where_snapshots_are_kept(mixed_llm, tmp_path):
    assert mixed_llm.save_prefix(DOCUMENT[:10], tmp_path / "saved") == 0
    with scheduling(mixed_llm):
        assert mixed_llm.load_prefix(tmp_path / "saved") == 0


def test_version_1_still_loads(q4):
    """Today's quantizer may choose other codes, so the file's pages must be as close to f16 as fresh ones are."""

    def scores(llm):
        return np.array(llm.score([(DOCUMENT[:129], DOCUMENT[129:])])[0].token_logprobs)

    with LLM(MODEL, kv_cache="f16", progress=False) as f16:
        exact = scores(f16)
    with scheduling(q4):
        fresh = scores(q4)
    with scheduling(q4):
        q4.generate([9] * 200, PARAMS)  # overwrites those pages
    with scheduling(q4):
        q4.load_prefix(FIXTURE)
        assert q4.generate(DOCUMENT, PARAMS)[0].cached_tokens == 128
        assert np.linalg.norm(scores(q4) - exact) < 1.5 * np.linalg.norm(fresh - exact)


@pytest.mark.parametrize("name", ["lfm2", "gemma3"])
def test_version_2_loads_with_recurrent_state_or_windows(name):
    """Each file is the first 128 of the fixture's tokens, with an f16 cache and the CPU kernels."""
    golden = np.load(DATA / f"{name}.npz")
    tokens = golden["tokens"].tolist()
    with LLM(DATA / name, max_batch=1, kv_cache="f16", progress=False) as llm:
        llm.load_prefix(FIXTURE.with_name(f"version-2-{name}.prefix"))
        (result,) = llm.generate(tokens[:129], replace(PARAMS, max_tokens=1))
    assert result.cached_tokens == 128
    want = float(log_softmax(golden["folder_logits"][128]).max())
    assert result.choices[0].logprobs[0].logprob == pytest.approx(want, abs=5e-3)


def test_another_model_or_cache_type_is_refused(tiny_llm, tiny_folder, tmp_path):
    tiny_llm.save_prefix(DOCUMENT, tmp_path / "f16")
    with LLM(tiny_folder, kv_cache="q4", progress=False) as llm:
        with pytest.raises(InputError, match="another cache type"):
            llm.load_prefix(tmp_path / "f16")
        with pytest.raises(InputError, match="another model"):
            llm.load_prefix(FIXTURE)


def test_no_damaged_file_reaches_the_cache(q4, tmp_path):
    good, path, draw = FIXTURE.read_bytes(), tmp_path / "damaged", random.Random(0)
    damaged = [b"", b"<html>", good[:20], good[:500], good[:-1], good + b"\0", good[:24] + b"[" * 100_000]
    for at in [*range(0, 700, 5), *draw.sample(range(len(good)), 20)]:
        damaged.append(good[:at] + bytes([good[at] ^ 1 << draw.randrange(8)]) + good[at + 1 :])
    with scheduling(q4) as scheduler:
        for data in damaged:
            path.write_bytes(data)
            with pytest.raises(InputError):
                q4.load_prefix(path)
        assert not scheduler.store.entries
    path.write_bytes(good[:16] + b"\5" + good[17:])
    with pytest.raises(InputError, match="format version 5"):
        q4.load_prefix(path)


def test_tokens_outside_the_vocabulary_are_refused_under_a_right_checksum(q4, tmp_path):
    good = FIXTURE.read_bytes()
    end = 24 + int.from_bytes(good[20:24], "little")
    header = json.loads(good[24:end])
    text = json.dumps(header | {"tokens": [-1, *header["tokens"][1:]]}).encode()
    data = good[:20] + len(text).to_bytes(4, "little") + text + good[end:-4]
    (tmp_path / "saved").write_bytes(data + zlib.crc32(data).to_bytes(4, "little"))
    with pytest.raises(InputError, match="tokens that the model lacks"):
        q4.load_prefix(tmp_path / "saved")


def test_saving_destroys_no_other_file(tiny_llm, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path, message in ((tmp_path / "notes", "not a saved prefix"), (tmp_path / "no" / "x", "cannot write")):
        with pytest.raises(InputError, match=message):
            tiny_llm.save_prefix(DOCUMENT, path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
