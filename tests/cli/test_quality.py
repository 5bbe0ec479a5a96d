import json

import numpy as np
import pytest
from scipy.special import log_softmax

from jaxinfer import Tokenizer, load_model
from jaxinfer.cli import main
from tests.tiny_models import write_folder

TEXT = "".join(f"Line {number} of the text, in a café.\n" for number in range(20))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("quality") / "model")


@pytest.fixture
def quality(folder, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text(TEXT, "utf-16", newline="\r\n")

    def run(*flags):
        status = main(["quality", str(folder), str(text), "--tokens", "300", "--window", "160", *map(str, flags)])
        return status, *capsys.readouterr()

    return run


def test_streamed_figures_equal_those_of_whole_windows(quality, folder):
    report = json.loads(quality("--kv-cache", "Q4_0", "--json")[1])
    model, ids = load_model(folder), np.array(Tokenizer.load(folder).encode(TEXT)[:300])

    def logprobs(kv_cache):
        cache = model.init_cache(batch=2, context=160, kv_cache=kv_cache)
        logits, _ = model(np.pad(ids, (0, 20)).reshape(2, 160), cache)
        return log_softmax(np.float64(logits).reshape(320, -1)[:300], axis=-1)

    exact, packed = logprobs("f16"), logprobs("q4")
    predicting = np.delete(np.arange(299), 159)
    f16, q4 = report["settings"]
    assert (f16["name"], f16["bytes_per_token"], f16["mean_kl"], q4["name"]) == ("f16", 256, 0, "q4")
    assert f16["perplexity"] == pytest.approx(np.exp(-exact[predicting, ids[predicting + 1]].mean()), rel=1e-4)
    assert q4["mean_kl"] == pytest.approx((np.exp(exact) * (exact - packed)).sum(-1).mean(), rel=1e-2)
    assert q4["mean_kl"] > 0
    assert [band["positions"] for band in q4["by_depth"]] == [256, 44]


def test_the_table_and_the_plot(quality, tmp_path):
    pytest.importorskip("matplotlib")
    status, out, _ = quality("--kv-cache", "q4", "--plot", tmp_path / "plot.SVG")
    assert status == 0
    assert all(words in out for words in ("300 tokens in windows of 160", "p99 KL", "| q4 ", "128-159"))
    assert "Mean KL" in (tmp_path / "plot.SVG").read_text()


def test_a_reference_becomes_the_baseline(quality, folder, tmp_path):
    other = write_folder(tmp_path / "other", seed=1)
    report = json.loads(quality("--reference", other, "--json")[1])
    assert [setting["name"] for setting in report["settings"]] == ["reference", "f16"]
    assert report["settings"][1]["mean_kl"] > 0.1
    assert json.loads(quality("--reference", folder, "--json")[1])["settings"][1]["mean_kl"] == 0


def test_a_reference_with_another_vocabulary_is_refused(quality, tmp_path):
    status, _, err = quality("--reference", write_folder(tmp_path / "other", vocab_size=320))
    assert (status, "another vocabulary" in err) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-cache q4,q5", "not a cache format"),
        ("--window 513", "context of 512"),
        ("--window 1", "at least 2"),
        ("--tokens -5", "must be from 2"),
        ("--plot figure.txt", ".png"),
        ("--plot absent/figure.png", "folder that exists"),
    ],
)
def test_mistakes_get_one_line(quality, flags, message):
    status, out, err = quality(*flags.split())
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert message in err
