import json

import pytest

from jaxinfer import SamplingParams, run_batch


class Jobs:
    """Runs jobs on the shared model, in one folder."""

    def __init__(self, llm, folder):
        self.llm, self.folder = llm, folder
        self.output = folder / "out.jsonl"

    def write(self, rows, name="in.jsonl"):
        """Text is written as it is, and anything else as JSON."""
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return self.folder / name

    def run(self, source, output=None, sampling=None, model=None, **options):
        params = SamplingParams(**{"max_tokens": 6, **(sampling or {})})
        return run_batch(model or self.llm, source, self.folder / (output or "out.jsonl"), params, **options)

    def read(self, name="out.jsonl"):
        return [json.loads(line) for line in (self.folder / name).read_text(encoding="utf-8").splitlines()]


@pytest.fixture
def jobs(tiny_llm, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxinfer.errors._warned", set())
    monkeypatch.setattr("os.fsync", lambda _: None)  # no test cuts the power
    yield Jobs(tiny_llm, tmp_path)
    assert not tiny_llm.engine.busy


@pytest.fixture
def uneven(jobs):
    """Thirty rows that finish out of order, one of them malformed."""
    rows = [{"id": f"r{i}", "prompt": f"row {i}", "max_tokens": 1 + i * 7 % 11} for i in range(30)]
    return jobs.write([*rows[:12], "{oops", *rows[13:]])
