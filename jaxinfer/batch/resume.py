"""Decides whether a call starts a job, continues it or is refused."""

from pathlib import Path

from jaxinfer.batch.job import Job
from jaxinfer.batch.model import JobModel
from jaxinfer.batch.settings import Settings
from jaxinfer.batch.spool import Spool
from jaxinfer.batch.state import State
from jaxinfer.errors import InputError


def earlier_job(state: State, output: Path) -> Job | None:
    """The job that wrote `output`. Deleting the output ends it."""
    if not output.exists():
        state.forget()
    elif state.job is None and output.stat().st_size:
        raise InputError(
            f"{output} exists and has no {state.path.name} to resume from; delete it, or choose another output"
        )
    return state.job


def check_resume(
    state: State, output: Path, model: JobModel, spool: Spool, settings: Settings, shard: tuple[int, int]
) -> Job | None:
    """The job to continue. One without a single answer has nothing to protect, and gives way to a changed one."""
    job = state.job
    assert job is not None
    changes = _shard_change(job, shard) + job.settings.differences(settings) + model.plan_differences(job.plan)
    changes += ["the input is different"] * ((spool.digest, spool.count) != (job.input, job.rows))
    changes = changes or model.differences(job)
    if not changes:
        return job
    totals = state.totals(job.positions)
    if not totals["ok"][0] and not totals["length"][0]:
        state.forget()
        return None
    raise InputError(
        f"cannot resume {output}: {'; '.join(changes)}. Run the job as it began, choose another output, or delete "
        "this one to start again; --redo errors,length reruns those rows with new settings or corrected input"
    )


def check_redo(
    state: State, output: Path, model: JobModel, spool: Spool, statuses: list[str], shard: tuple[int, int]
) -> None:
    """The settings may change, and so may the rows that run again."""
    job = state.job
    assert job is not None
    changes = _shard_change(job, shard) or model.differences(job)
    if spool.count != job.rows:
        changes.append(f"the input had {job.rows:,} rows and now has {spool.count:,}")
    elif spool.digest != job.input:
        for item in spool.items(job.positions):
            if (done := state.get(item.position)) and done.status not in statuses and done.digest != item.digest:
                changes.append(f"line {item.row.line} of the input has changed, and is not among the rows to redo")
                break
    if changes:
        raise InputError(f"cannot redo rows of {output}: {'; '.join(changes)}")


def _shard_change(job: Job, shard: tuple[int, int]) -> list[str]:
    before, now = f"{job.shard}/{job.shards}", f"{shard[0]}/{shard[1]}"
    return [f"shard was {before} and is now {now}"] * (before != now)
