"""`run_batch`: a whole job, from its arguments to its summary."""

import datetime
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxinfer.batch import arguments
from jaxinfer.batch.answers import KINDS, Answers
from jaxinfer.batch.arguments import wait_for_all
from jaxinfer.batch.inputs import Item, Spool, read_rows, scratch_database
from jaxinfer.batch.job import VERSION, Job, PinnedPlan, Redo, Settings, shard_positions
from jaxinfer.batch.output import Output, check_output, claim
from jaxinfer.batch.records import Schema
from jaxinfer.batch.runner import PROBATION_ROWS, Runner, check_rows, progress_bar
from jaxinfer.batch.state import BatchSummary, State, beside, summarize
from jaxinfer.engine.requests import Prompts
from jaxinfer.errors import InputError, warn_once, whole_number
from jaxinfer.process import hearing_ctrl_c
from jaxinfer.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxinfer.batch.model import JobModel
    from jaxinfer.llm import LLM


@hearing_ctrl_c()
def run_batch(
    model: "str | os.PathLike[str] | LLM",
    input: str | os.PathLike[str] | Iterable[Any],
    output: str | os.PathLike[str],
    params: SamplingParams | None = None,
    *,
    template: str | None = None,
    system: str | None = None,
    raw: bool = False,
    template_args: Mapping[str, Any] | None = None,
    labels: Sequence[str] | None = None,
    embed: bool = False,
    pooling: str | None = None,
    dimensions: int | None = None,
    rerank: str | None = None,
    instruction: str | None = None,
    format: str | None = None,
    encoding: str | None = None,
    keep: Sequence[str] = (),
    limit: int | None = None,
    shard: str | tuple[int, int] | None = None,
    redo: str | Sequence[str] | None = None,
    dry_run: bool = False,
    keep_going: bool = False,
    prefix: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    **options: Any,
) -> BatchSummary:
    """Answers every row of `input`, a file, a table or a list, into the JSON Lines file `output`, resumably.

    With `labels`, `embed` or `rerank` (the query), a row gets a label, a vector or a score in place of an answer.
    `options` are those of `LLM`. A row that cannot run gets an error in its own line; a job that cannot run raises.
    docs/guide/batch.md describes the arguments, and docs/reference/batch-files.md the formats.
    """
    source, statuses = arguments.checked_input(input), arguments.checked_redo(redo)
    limit = None if limit is None else whole_number("limit", limit)
    encoding = arguments.checked_encoding(encoding, source)
    index, count, path = arguments.checked_shard(shard, arguments.checked_output(output))
    given = Settings.given(
        params, template_args, keep, labels, dimensions, template=template, system=system, raw=bool(raw),
        embed=bool(embed), pooling=pooling, rerank=rerank, instruction=instruction,
        adapters=arguments.adapter_names(model, options.get("lora")),
    )  # fmt: skip
    prefixes = arguments.checked_prefixes(prefix)
    if dry_run and statuses:
        raise InputError("a dry run checks every row, so it takes no redo")
    check_output(path, [source] if isinstance(source, Path) else [])
    with ExitStack() as stack:
        database = stack.enter_context(scratch_database())

        def read(settings: Settings, version: int = VERSION, begun: bool = False) -> Spool:
            schema = Schema.of(settings)
            rows = read_rows(source, format, schema, encoding, keep_going or begun, version)
            spool = Spool(database, rows, schema)
            if not spool.count:
                raise InputError(f"{source if isinstance(source, Path) else 'the input'} has no rows")
            if spool.is_openai and (settings.template is not None or settings.raw):
                raise InputError("the input is in OpenAI's batch format, to which template and raw do not apply")
            if spool.is_openai and settings.kind != "generate":
                raise InputError(f"OpenAI's batch format only generates; for {settings.kind}, give each row a prompt")
            _warn_of_unused_adapters(settings, schema, spool)
            return spool

        def open_model() -> "JobModel":
            from jaxinfer.batch.model import JobModel  # it loads JAX, which a faulty input need not wait for

            return JobModel(model, options, prefixes, stack)

        if dry_run:
            settings = given.complete()
            spool, job_model = read(settings), open_model()
            prompts = job_model.prompts_without_weights()
            job_model.check_backend()
            positions = shard_positions(spool.count, index, count)[:limit]
            answers = KINDS[settings.kind](settings, prompts, None, spool.is_openai, base_names=job_model.names)
            with progress_bar(len(positions), 0, options.get("progress")) as bar:
                return check_rows(answers, spool.items(positions), path, bar)

        stack.enter_context(claim(path))
        state = stack.enter_context(closing(State(beside(path, "state"), database)))
        job = _earlier_job(state, path)
        if statuses and job is None:
            raise InputError(f"there is no job at {path} whose rows could be redone; run it first")
        settings = job.settings.amended(given) if job and statuses else given.complete()
        version = job.version if job and (statuses or state.has_answers) else VERSION
        spool, job_model = read(settings, version, begun=job is not None), open_model()
        if job:
            job_model.follow(job)
        writer = stack.enter_context(closing(Output(path, state)))
        call = _Call(job_model, spool, settings, state, writer, (index, count), limit, options.get("progress"))
        summary = call.redo(statuses) if statuses else call.start_or_resume(keep_going)
    if shard is None and count > 1:
        wait_for_all()
    return summary


@dataclass
class _Call:
    model: "JobModel"
    spool: Spool
    settings: Settings
    state: State
    output: Output
    shard: tuple[int, int]
    limit: int | None
    progress: bool | None

    def start_or_resume(self, keep_going: bool) -> BatchSummary:
        state, path = self.state, self.output.path
        job = state.job and self._resumable(state.job)
        if job is None:
            job = self._start()
        state.begin(job)
        self.output.open()
        positions = job.positions[: self.limit]
        finished = sum(rows for rows, *_ in state.totals(positions).values())
        if finished == len(positions):
            return summarize(state, path, job.positions)
        items = (item for item in self.spool.items(positions) if not state.get(item.position))
        probation = job.positions[: 0 if keep_going or len(positions) <= PROBATION_ROWS else PROBATION_ROWS]
        return self._run(job, job.plan, 0, items, (len(positions), finished), probation)

    def redo(self, statuses: list[str]) -> BatchSummary:
        state, job = self.state, self.state.job
        assert job is not None
        self._check_redo(job, statuses)
        begun = job.redo
        continues = bool(
            begun
            and (begun.statuses, begun.settings, job.input) == (statuses, self.settings, self.spool.digest)
            and not self.model.plan_differences(begun.plan)
        )
        rounds, positions = job.rounds + (not continues), job.positions[: self.limit]

        def items() -> Iterator[Item]:
            for item in self.spool.items(positions):
                if (done := state.get(item.position)) and done.status in statuses and done.round < rounds:
                    yield item

        state.begin(job)
        self.output.open()
        total = sum(1 for _ in items())
        if total:
            plan = begun.plan if begun and continues else self.model.load_for_redo(job.plan)
            job = replace(job, input=self.spool.digest, rounds=rounds, redo=Redo(statuses, self.settings, plan))
            self._answers(job, plan)  # settings that cannot work are refused before they are stored
            state.begin(job)
            summary = self._run(job, plan, rounds, items(), (total, 0), range(0))
            self.output.rewrite()
        else:
            summary = summarize(state, self.output.path, job.positions)
        state.begin(replace(job, input=self.spool.digest, redo=None))
        return summary

    def _resumable(self, job: Job) -> Job | None:
        """The job to continue. One without a single answer has nothing to protect, and gives way to a changed one."""
        changes = self._shard_change(job) + job.settings.differences(self.settings)
        changes += self.model.plan_differences(job.plan)
        changes += ["the input is different"] * ((self.spool.digest, self.spool.count) != (job.input, job.rows))
        changes = changes or self.model.differences(job)
        if not changes and (job.version == VERSION or self.state.has_answers):
            return job
        if not self.state.has_answers:
            self.state.forget()
            return None
        raise InputError(
            f"cannot resume {self.output.path}: {'; '.join(changes)}. Run the job as it began, choose another output, "
            "or delete this one to start again; --redo errors,length reruns those rows with new settings or corrected "
            "input"
        )

    def _check_redo(self, job: Job, statuses: list[str]) -> None:
        """The settings may change, and so may the rows that run again."""
        changes = self._shard_change(job) or self.model.differences(job)
        if self.spool.count != job.rows:
            changes.append(f"the input had {job.rows:,} rows and now has {self.spool.count:,}")
        elif self.spool.digest != job.input:
            for item in self.spool.items(job.positions):
                done = self.state.get(item.position)
                if done and done.status not in statuses and done.digest != item.digest:
                    changes.append(f"line {item.row.line} of the input has changed, and is not among the rows to redo")
                    break
        if changes:
            raise InputError(f"cannot redo rows of {self.output.path}: {'; '.join(changes)}")

    def _shard_change(self, job: Job) -> list[str]:
        before, now = f"{job.shard}/{job.shards}", f"{self.shard[0]}/{self.shard[1]}"
        return [f"shard was {before} and is now {now}"] * (before != now)

    def _start(self) -> Job:
        plan = self.model.load(None)[1]
        date = datetime.date.today().isoformat() if self.model.template.reads_clock else None
        source, spool = self.model.source, self.spool
        job = Job(
            self.model.identity, source.repo, source.revision, spool.digest, spool.count, *self.shard,
            self.settings, plan, date, version=VERSION,
        )  # fmt: skip
        answers = self._answers(job, plan)  # settings that cannot work are refused before a file is written
        job = replace(job, pooling=answers.pooling)
        if self.output.path.exists():
            self.output.path.write_bytes(b"")
        self.state.begin(job)
        self.output.path.touch()  # last, or a kill could leave it beside the state of a job that was deleted
        return job

    def _answers(self, job: Job, plan: PinnedPlan, round: int = 0) -> Answers:
        own = self.model.load(plan)[0].engine.prompts
        prompts = Prompts(own.template, own.vocab_size, plan.context, own.defaults, own.retrieval, own.adapter_names)
        answers = KINDS[self.settings.kind](
            self.settings, prompts, job.date, self.spool.is_openai, round, job.version, self.model.names
        )
        if job.pooling not in (None, answers.pooling):
            raise InputError(
                f"cannot resume {self.output.path}: the pooling was {job.pooling}, and is now {answers.pooling}. Give "
                "the model the name and the files that it had, or choose another output"
            )
        return answers

    def _run(
        self, job: Job, plan: PinnedPlan, round: int, items: Iterable[Item], counts: tuple[int, int], probation: range
    ) -> BatchSummary:
        answers, longest = self._answers(job, plan, round), self.model.faithful_length(plan)
        if self.model.has_prefixes and not answers.uses_prefix_cache:
            warn_once("prefix is ignored: mean pooling needs every token's state, which a saved prefix does not hold")
        runner = Runner(answers, self.state, self.output, probation, longest)
        with progress_bar(*counts, self.progress) as bar:
            runner.run(self.model.load(plan)[0].engine, items, bar)
        self.output.verify()
        self.state.verify()
        summary = summarize(self.state, self.output.path, job.positions)
        speed = runner.tokens / runner.seconds if runner.seconds else 0.0
        return replace(summary, ran=runner.rows, seconds=runner.seconds, tokens_per_second=speed)


def _warn_of_unused_adapters(settings: Settings, schema: Schema, spool: Spool) -> None:
    """The column that was meant to choose may have another name, and would then only be carried through."""
    if not settings.adapters or (settings.sampling | settings.overrides).get("lora"):
        return

    def chooses(item: Item) -> bool:
        body = item.row.fields.get("body")
        if spool.is_openai and isinstance(body, dict) and body.get("model") in settings.adapters:
            return True
        return schema.sets("lora", item.row)

    if not any(map(chooses, spool.items(range(spool.count)))):
        warn_once(
            "no row chooses an adapter, so the base model answers all; give an adapter's name in a row's `lora` "
            "field, as its `model` in OpenAI's format, or with --use-lora (lora in SamplingParams)"
        )


def _earlier_job(state: State, output: Path) -> Job | None:
    """The job that wrote `output`. Deleting the output ends it."""
    if not output.exists():
        state.forget()
    elif state.job is None and output.stat().st_size:
        raise InputError(
            f"{output} exists and has no {state.path.name} to resume from; delete it, or choose another output"
        )
    return state.job
