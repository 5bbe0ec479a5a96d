import math
import weakref

import numpy as np
import pytest

from jaxinfer.errors import InputError, JaxinferError
from jaxinfer.tools.quality.scores import compare, cut_windows


def fixed(probabilities_at, chunk=50):
    """A run whose distribution depends on the position alone. The offset shows that logits get normalized."""

    def run(window):
        logits = np.log(np.float32([probabilities_at(position) for position in range(len(window))])) + 3
        yield from np.split(logits, range(chunk, len(window), chunk))

    return run


def test_windows_tile_the_text_and_count_the_bos():
    assert [w.tolist() for w in cut_windows(range(10, 30), tokens=10, window=4, bos=None)] == [
        [10, 11, 12, 13],
        [14, 15, 16, 17],
        [18, 19],
    ]
    assert [w.tolist() for w in cut_windows(range(10, 30), tokens=8, window=4, bos=1)] == [
        [1, 10, 11, 12],
        [1, 13, 14, 15],
    ]


def test_a_last_token_alone_makes_no_window():
    assert [len(w) for w in cut_windows(range(5), tokens=100, window=4, bos=None)] == [4]


@pytest.mark.parametrize(("ids", "window"), [([], 4), ([7], 4), ([7, 8], 1)])
def test_nothing_to_score_is_refused(ids, window):
    with pytest.raises(InputError):
        cut_windows(ids, tokens=8, window=window, bos=None)


def test_figures_equal_their_closed_forms():
    runs = {"base": fixed(lambda _: [0.8, 0.2]), "drifts": fixed(lambda at: [0.8, 0.2] if at < 128 else [0.4, 0.6])}
    report = compare(runs, [np.zeros(200, np.int32)] * 2)
    base, drifts = report["settings"]
    kl = 0.8 * math.log(0.8 / 0.4) + 0.2 * math.log(0.2 / 0.6)  # from the baseline; the reverse is 0.38

    assert (report["baseline"], report["tokens"], report["window"]) == ("base", 400, 200)
    assert (base["mean_kl"], base["top_token_agreement"], base["perplexity"]) == (0, 1, pytest.approx(1.25))
    assert drifts["mean_kl"] == pytest.approx(kl * 72 / 200, rel=1e-5)
    assert drifts["p99_kl"] == pytest.approx(kl, rel=1e-5)
    assert drifts["top_token_agreement"] == 128 / 200
    assert drifts["perplexity"] == pytest.approx((1.25**128 * 2.5**71) ** (1 / 199))  # the last token has no target
    bands = [(band["start"], band["end"], band["positions"], band["mean_kl"]) for band in drifts["by_depth"]]
    assert bands == [(0, 128, 256, 0), (128, 200, 144, pytest.approx(kl, rel=1e-5))]


def test_each_position_is_scored_on_the_next_token():
    run = fixed(lambda at: [0.1, 0.9] if at % 2 == 0 else [0.9, 0.1], chunk=3)
    report = compare({"only": run}, [np.arange(20, dtype=np.int32) % 2])
    assert report["settings"][0]["perplexity"] == pytest.approx(1 / 0.9)


def test_logits_are_dropped_as_they_are_scored():
    made = []

    def run(window):
        for _ in range(len(window) // 10):
            assert sum(reference() is not None for reference in made) <= 2
            logits = np.zeros((10, 5), np.float32)
            made.append(weakref.ref(logits))
            yield logits

    compare({"only": run}, [np.zeros(200, np.int32)])
    assert len(made) == 20


def test_logits_that_are_not_finite_name_their_run():
    runs = {"f16": fixed(lambda _: [0.5, 0.5]), "q4": fixed(lambda _: [0.5, math.nan])}
    with pytest.raises(JaxinferError, match="q4 run"):
        compare(runs, [np.zeros(4, np.int32)])
