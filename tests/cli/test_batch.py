import io
import json
from pathlib import Path

import pytest

from jaxinfer.cli import main


@pytest.fixture
def run(tiny_llm, tiny_folder, tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that has in.csv, on the model that is loaded already."""
    monkeypatch.setattr("jaxinfer.batch.model.JobModel._new_llm", lambda *_: tiny_llm)
    monkeypatch.setattr(tiny_llm, "close", lambda: None)
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(f"text\ncats\n{'x' * 600}\ndogs\n")

    def run(*flags, source="in.csv", output="out.jsonl", sampling=("--max-tokens", "4")):
        job = [str(tiny_folder), source, output, "--template", "Summarize: {text}", *sampling]
        return main(["batch", *job, *flags]), *capsys.readouterr()

    return run


def test_the_status_and_the_summary_tell_of_failed_and_cut_rows(run):
    assert run("--limit", "1")[0] == 0
    status, out, err = run("--progress")
    assert (status, out) == (3, "")
    assert all(
        part in err for part in ("line 3: the prompt is too long", "3 of 3 rows", "1 with errors", "2 cut by length")
    )
    assert "1/3 rows" in err and " left" in err and "tokens/s" in err
    status, out, _ = run("--json", "--redo", "length", "--max-tokens", "5")
    assert (status, json.loads(out)["ran"], json.loads(out)["completion_tokens"]) == (3, 2, 10)
    status, _, err = run("--temperature", "0")
    assert status == 1 and err.startswith("error: cannot resume out.jsonl: temperature was unset and is now 0.0")


def test_a_dry_run_shows_the_first_prompt_and_the_totals(run):
    status, out, _ = run("--dry-run")
    assert status == 3 and "<|im_start|>user\nSummarize: cats<|im_end|>" in out and "line 3" in out
    assert "at most 8 generated tokens" in out and not Path("out.jsonl").exists()


def test_rows_can_be_piped_in(run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"cats\r\ndogs\r\n"))))
    assert run(source="-")[0] == 0
    assert [json.loads(line)["input_text"] for line in Path("out.jsonl").read_bytes().splitlines()] == ["cats", "dogs"]


@pytest.mark.parametrize(
    ("flags", "labels"),
    [(["a b, c"], ["a b", "c"]), (["a", "--labels", "b"], ["a", "b"]), (['[" a", "b, c"]'], [" a", "b, c"])],
)
def test_labels_are_split_at_commas_or_given_as_json(run, flags, labels):
    assert run("--labels", *flags, sampling=())[0] == 3
    assert list(json.loads(Path("out.jsonl").read_bytes().splitlines()[0])["probabilities"]) == labels


def test_the_other_kinds_of_job_and_a_prefix_have_flags(run):
    assert run("--embed", "--pooling", "last", "--dimensions", "3", "--limit", "1", sampling=())[0] == 0
    assert len(json.loads(Path("out.jsonl").read_bytes())["embedding"]) == 3
    for flags, message in [
        (["--labels", "[a, b]"], "JSON list"),
        (["--rerank", "Why?", "--instruction", "Judge"], "not a reranker"),
        (["--prefix", "in.csv"], "saved prefix"),
    ]:
        status, _, err = run(*flags, output="other.jsonl", sampling=())
        assert status == 1 and message in err


def test_the_encoding_can_be_named(run):
    Path("in.csv").write_bytes("text\ncafé\n".encode("cp1252"))
    status, _, err = run("--dry-run")
    assert status == 1 and "--encoding" in err
    assert "Summarize: café" in run("--dry-run", "--encoding", "cp1252")[1]


@pytest.mark.parametrize("flags", [["--dry-run"], ["--progress"], ["--format", "csv"], ["--bad\x1b[2J"]])
def test_no_text_drives_the_terminal(run, monkeypatch, flags):
    codes = "\x1b]0;TITLE\x07\x9b2J"
    Path(f"{codes}.txt").write_text(f"{json.dumps({'text': codes})}\n{json.dumps({'text': 'x', 'regex': f'({codes}'})}")
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(f"sys.{stream}.isatty", lambda: True)
    _, out, err = run(*flags, source=f"{codes}.txt", output=f"{codes}.jsonl")
    assert r"\x1b" in out + err and not set(out + err) & set("\x1b\x07\x9b")
    if flags == ["--progress"]:
        assert (
            "\r  0%" in err and json.loads(Path(f"{codes}.jsonl").read_bytes().split(b"\n")[0])["input_text"] == codes
        )


def test_ctrl_c_says_how_to_go_on(run, tiny_llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(tiny_llm.engine.runner, "forward", interrupt)
        status, _, err = run()
    assert status == 130 and "the same command resumes" in err
    run(), run(output="whole.jsonl")
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


def test_merge_takes_what_a_shell_pattern_matches(run):
    run("--shard", "0/2", output="part0"), run("--shard", "1/2", output="part1"), run()
    assert main(["merge", *map(str, Path().glob("part*")), "-o", "merged"]) == 3
    assert Path("merged").read_bytes() == Path("out.jsonl").read_bytes()
