import json
from contextlib import closing

import pytest

from jaxinfer.cli import main
from jaxinfer.tools.bench import runner
from jaxinfer.tools.bench.rows import TEXT_TOKENS, parse_row
from tests.ops.backends import needs_kernels
from tests.tiny_models import write_folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_folder(tmp_path_factory.mktemp("bench") / "model", max_position_embeddings=1024))


@pytest.fixture
def bench(folder, capsys):
    def run(*flags):
        status = main(["bench", folder, "--rounds", "2", "--steps", "3", *map(str, flags)])
        return status, *capsys.readouterr()

    return run


def test_each_row_times_the_work_that_its_name_says(folder, monkeypatch):
    generated, generate = [], runner._generate
    monkeypatch.setattr(runner, "_generate", lambda *arguments: generated.append(generate(*arguments)) or generated[-1])

    with closing(runner.Runner(folder, 3, {})) as rows:

        def timed(name):
            return rows.measure(parse_row(name)), generated[-1]

        speed, [result] = timed("prefill-70-at-128")
        assert (len(result.prompt_tokens), result.cached_tokens, len(result.tokens)) == (198, 128, 1)
        assert speed == 70 / result.timings.prefill

        speed, [result] = timed("depth-200-f16")
        assert (result.cached_tokens, len(result.tokens)) == (200, 4)
        assert speed == pytest.approx(3 / result.timings.decode, rel=1e-3)

        speed, results = timed("decode-4")
        assert [len(result.tokens) for result in results] == [4] * 4
        assert speed <= 1.001 * 12 / max(result.timings.decode for result in results)

        _, [result] = timed("write-plain")
        assert len(result.tokens) == TEXT_TOKENS


@needs_kernels
def test_each_round_is_set_against_the_limits_of_its_own_moment(folder, monkeypatch):
    """The machine's speed doubles from round to round. The ratio of the medians would be half as large."""
    limits, speeds = iter([1e6, 1e6, 2e6, 2e6, 4e6, 4e6]), iter([10.0, 10.0, 40.0])
    monkeypatch.setattr(runner, "machine_limits", lambda llm, threads: (limit := next(limits), 10 * limit))
    monkeypatch.setattr(runner, "work_per_token", lambda *_: (5e4, 1e5))
    monkeypatch.setattr(runner.Runner, "time_row", lambda self, row: next(speeds))
    with closing(runner.Runner(folder, 3, {"backend": "cpu"})) as rows:
        row = parse_row("decode-1")
        samples = [rows.measure(row) for _ in range(3)]
        record = rows.record(row, samples)
        assert (record["of_read_bandwidth"], record["of_integer_peak"]) == pytest.approx((0.5, 0.1))
        assert rows.describe()["limits"] == {"bytes_per_s": 2e6, "macs_per_s": 2e7}


def test_json_and_the_plot(bench, tmp_path):
    pytest.importorskip("matplotlib")
    status, out, _ = bench(
        "--rows", "decode-1,depth-100-f16", "--rows", "memory", "--json", "--plot", tmp_path / "p.svg"
    )
    report = json.loads(out)
    rows = [(row["row"], row["unit"], len(row["jaxinfer"]["samples"])) for row in report["rows"]]
    assert (status, report["random_weights"]) == (0, False)
    assert rows == [("memory", "GiB", 1), ("decode-1", "tokens/s", 2), ("depth-100-f16", "tokens/s", 2)]
    assert "f16 cache" in (tmp_path / "p.svg").read_text()


def test_usual_rows_beyond_the_context_are_left_out_aloud(bench, monkeypatch):
    monkeypatch.setattr(runner.Runner, "measure", lambda self, row: 12.5)
    status, out, err = bench()
    assert status == 0
    assert all(words in out for words in ("| prefill-512 ", "| start-cold ", "12.50 (12.50 to 12.50)"))
    assert "depth-8192" not in out
    assert "depth-8192 passes the model's context" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rows fast", "the rows are"),
        ("--rows depth-8192", "context of 1024"),
        ("--plot p.doc", ".png"),
        ("--rows decode-1 --expert-placement nowhere", "nowhere"),
    ],
)
def test_mistakes_get_one_line(bench, flags, message):
    status, out, err = bench(*flags.split())
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert message in err
