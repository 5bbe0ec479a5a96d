"""Joins the shards of a job into the output that one run would have written."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from jaxinfer.batch.arguments import checked_output
from jaxinfer.batch.inputs import scratch_database
from jaxinfer.batch.job import Job, describe_changes
from jaxinfer.batch.output import Output, check_output, claim
from jaxinfer.batch.state import BatchSummary, State, beside, summarize
from jaxinfer.errors import InputError, warn_once

PathLike = str | os.PathLike[str]


def merge_shards(shards: Iterable[PathLike], output: PathLike) -> BatchSummary:
    """`shards` are the outputs of all of one job's shards, in any order, each with its state beside it.

    The merged output has a state too, so its rows can be redone.
    """
    given = [shards] if isinstance(shards, str | os.PathLike) else list(shards)
    paths, path = list(dict.fromkeys(map(checked_output, given))), checked_output(output)
    paths = [each for each in paths if each.suffix not in (".state", ".lock") or each.with_suffix("") not in paths]
    if not paths:
        raise InputError("there are no shards to merge")
    check_output(path, [*paths, *(beside(each, "state") for each in paths)])
    with ExitStack() as stack:
        stack.enter_context(claim(path))
        states = (State(beside(each, "state"), stack.enter_context(scratch_database())) for each in paths)
        parts = sorted(((_finished_job(state), state) for state in states), key=lambda part: part[0].shard)
        job = _whole_job([job for job, _ in parts], [state.path.with_suffix("") for _, state in parts])
        merged = stack.enter_context(closing(State(beside(path, "state"), stack.enter_context(scratch_database()))))
        if path.exists() and path.stat().st_size:
            raise InputError(f"{path} exists; delete it, or choose another output")
        merged.forget()
        merged.begin(job)
        for part, state in parts:
            for done, line in state.rows(part.positions):
                merged.add(done, line)
        with closing(Output(path, merged)) as writer:
            writer.rewrite()
        return summarize(merged, path, job.positions)


def _finished_job(state: State) -> Job:
    if not state.path.is_file():
        raise InputError(f"{state.path} is missing; copy each shard's state along with its output")
    job, name = state.job, state.path.with_suffix("")
    left = job and len(job.positions) - sum(rows for rows, *_ in state.totals(job.positions).values())
    if job is None or left or job.redo:
        raise InputError(f"{name} is not finished; run its command again")
    return job


def _whole_job(jobs: list[Job], names: list[Path]) -> Job:
    first = jobs[0]
    for job, name in zip(jobs, names, strict=True):
        changes = first.settings.differences(job.settings)
        changes += [
            f"its {part} is different"
            for part in ("model", "input", "pooling")
            if getattr(job, part) != getattr(first, part)
        ]
        changes += [f"it is one of {job.shards} shards, not {first.shards}"] * (job.shards != first.shards)
        changes += ["after correcting the input, run --redo errors on every shard"] * (job.input != first.input)
        if changes or job.rows != first.rows:
            raise InputError(f"{name} is not from the same job as {names[0]}: {'; '.join(changes)}")
        before, after = (
            {**vars(j.plan), "memory": 0, "context_was_given": 0, "date": j.date, "the state's version": j.version}
            for j in (first, job)
        )
        if changes := describe_changes(before, after):
            warn_once(f"{name} ran otherwise than {names[0]}, so one run might give other bytes: {'; '.join(changes)}")
    present = [job.shard for job in jobs]
    if twice := [shard for shard, after in pairwise(present) if shard == after]:
        raise InputError(f"shard {twice[0]}/{first.shards} is given twice")
    if len(present) < first.shards:
        missing = next(shard for shard, given in enumerate([*present, None]) if shard != given)
        raise InputError(f"shard {missing}/{first.shards} is missing")
    return replace(first, shard=0, shards=1, rounds=max(job.rounds for job in jobs))
