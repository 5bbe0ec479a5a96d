"""The report, rewritten after every result so that it is whole whenever the run stops, and the jobs' logs."""

import re
import time
from pathlib import Path

from gpu_check.worker import Result

TITLES = {
    "problems": "Problems",
    "kernels": "Kernels against the reference: the share of the allowed error",
    "golden": "Golden logits, in a prefill and a short step: the share of the allowed error",
    "answer": "A trained model's answer, with a q4 cache",
    "invariance": "Tokens and logprobs, alone and in a batch",
    "heads": "Attention with large heads: the share of the allowed error",
    "plan": "The plan for 8 GiB",
    "spill": "A cache that is mostly on the host",
    "experts": "Experts in RAM, against the same on the card",
    "memory": "With the whole card",
    "speed": "Tokens a second",
    "llama.cpp": "Tokens a second, in turn with llama.cpp at its fastest setting",
    "cpu": "Tokens a second on the CPU, in turn with llama.cpp at its fastest setting",
    "matmul": "Matmul on the shape of the feed-forward network's last matrix",
    "attention": "Attention for one token in one layer",
    "families": "Each family's logits, in a prefill and a short step: the share of the allowed error",
    "tiles": "Tuned tiles",
    "build": "Builds",
}
_LOG_BYTES = 100_000  # of each job's log: its start and its end
_XLA_ERROR = re.compile(r"^E\d{4} (?!.*slow_operation_alarm).*?\] (.*)", re.MULTILINE)


class Report:
    def __init__(self, path: Path, heading: str) -> None:
        self.path, self.heading, self.started = path, heading, time.monotonic()
        self.results: list[Result] = []
        self.log = path.with_name(f"{path.stem}-log.txt")
        self.path.write_text(str(self), encoding="utf-8")
        self.log.write_bytes(b"")

    @property
    def failures(self) -> int:
        return sum(not result.passed for result in self.results)

    def add(self, result: Result) -> None:
        self.results.append(result)
        print(f"{time.monotonic() - self.started:3.0f} s", *filter(None, result[:3]), _cell(result), flush=True)
        self.path.write_text(str(self), encoding="utf-8")

    def add_log(self, job: str, began: float, ended: float, source: Path) -> None:
        text = source.read_text(encoding="utf-8", errors="replace")
        if error := _XLA_ERROR.search(text):
            self.add(Result("problems", job, "", f"XLA logged: {error[1][:200]}"))
        if len(text) > _LOG_BYTES:
            text = f"{text[: _LOG_BYTES // 2]}\n[...]\n{text[-_LOG_BYTES // 2 :]}"
        with self.log.open("a", encoding="utf-8") as log:
            log.write(f"=== {job}, from {began:.0f} s to {ended:.0f} s\n{text}\n")

    def __str__(self) -> str:
        seconds = time.monotonic() - self.started
        parts = [self.heading, f"{len(self.results)} results in {seconds:.0f} s; {self.failures} failed."]
        for section, title in TITLES.items():
            if results := [result for result in self.results if result.section == section]:
                parts += [f"## {title}", _table(results) if any(r.column for r in results) else _list(results)]
        return "\n\n".join(parts) + "\n"


def _cell(result: Result) -> str:
    text = result.text.replace("|", "/")
    return text if result.passed else f"FAILED: {text}"


def _list(results: list[Result]) -> str:
    return "\n".join(f"- {result.row}: {_cell(result)}" for result in results)


def _table(results: list[Result]) -> str:
    cells = {(result.row, result.column): _cell(result) for result in results}
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    lines += [[row, *(cells.get((row, column), "") for column in columns)] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
