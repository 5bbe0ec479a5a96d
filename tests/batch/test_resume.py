import datetime
import errno
import random
import shutil
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

from jaxinfer import LLM, CapacityError, InputError, JaxinferError, JaxinferWarning, SamplingParams, run_batch
from jaxinfer.batch.model import _kernels
from jaxinfer.batch.output import claim
from jaxinfer.batch.runner import Runner
from jaxinfer.batch.state import write_all
from tests.loaders.test_weight_types import float_tensors, write_models
from tests.tiny_models import write_folder

FIXTURE = Path(__file__).parents[1] / "data" / "batch"


class Killed(BaseException):
    pass


def fail_after(patch, count, error):
    """The job's files take `count` more bytes, and the write that passes them is torn."""

    def write(file, data):
        nonlocal count
        write_all(file, data[: max(count, 0)])
        if (count := count - len(data)) < 0:
            raise error

    patch.setattr("jaxinfer.batch.state.write_all", write)
    patch.setattr("jaxinfer.batch.output.write_all", write)


def saved(jobs):
    lines = (jobs.folder / "out.jsonl.state").read_bytes().split(b"\n")[:-1]
    return [int(line[10:].partition(b",")[0]) for line in lines if b"\t" in line]


def test_twenty_kills_lose_and_repeat_nothing(jobs, uneven):
    jobs.run(uneven, "whole.jsonl")
    whole, draw, before = (jobs.folder / "whole.jsonl").read_bytes(), random.Random(0), []
    for kill in range(20):
        error, raised = [
            (Killed(), Killed),
            (KeyboardInterrupt(), KeyboardInterrupt),
            (OSError(errno.ENOSPC, "Full"), CapacityError),
        ][kill % 3]
        with pytest.MonkeyPatch.context() as patch, pytest.raises(raised):
            fail_after(patch, [10, 200][kill] if kill < 2 else draw.randrange(1100), error)
            jobs.run(uneven)
        assert saved(jobs)[: len(before)] == before
        assert not jobs.output.exists() or whole.startswith(jobs.output.read_bytes())
        before = saved(jobs)
    assert len(before) > 10 and before != sorted(before)
    assert jobs.run(uneven).ran == 30 - len(before)
    assert jobs.output.read_bytes() == whole and sorted(saved(jobs)) == list(range(30))
    assert jobs.run(uneven).ran == 0 and not list(jobs.folder.glob("*changed*"))


def test_the_full_job_continues_a_limited_one(jobs, uneven):
    jobs.run(uneven, "whole.jsonl")
    start = jobs.run(uneven, limit=7)
    assert (start.finished, start.rows, jobs.read()) == (7, 30, jobs.read("whole.jsonl")[:7])
    uneven.write_bytes(uneven.read_text().replace("\n", "\r\n").encode("utf-16"))  # the same rows
    assert jobs.run(uneven).ran == 23
    assert jobs.output.read_bytes() == (jobs.folder / "whole.jsonl").read_bytes()


def test_another_model_input_or_setting_is_refused(jobs, uneven, tiny_folder):
    jobs.run(uneven, limit=3)
    before = jobs.output.read_bytes()
    other = write_folder(jobs.folder / "other", "nanbeige", seed=1)
    for source, options, message in [
        (jobs.write([*uneven.read_text().splitlines()[:-1], {"prompt": "new"}], "b.jsonl"), {}, "input is different"),
        (uneven, {"sampling": {"seed": 1}}, "seed was 0 and is now 1"),
        (uneven, {"system": "Be brief"}, "system was unset"),
        (uneven, {"shard": "0/2"}, "shard was 0/1"),
        (uneven, {"model": other}, "model is different"),
        (uneven, {"model": tiny_folder, "quantize": "q8_0"}, "quantize was unset"),
        (uneven, {"model": tiny_folder, "kv_cache": "q4_0"}, "kv_cache was 'f16' and is now 'q4'"),
        (uneven, {"model": tiny_folder, "context": 256}, "context was 512"),
        (uneven, {"model": tiny_folder, "chat_template": "{{ messages }}"}, "chat template is different"),
    ]:
        with pytest.raises(InputError, match=message):
            jobs.run(source, **options)
    assert jobs.output.read_bytes() == before
    moved = shutil.copytree(tiny_folder, jobs.folder / "moved")
    assert jobs.run(uneven, model=moved, limit=3, kv_cache="F16", device_layers=99, max_batch=2).finished == 3
    jobs.output.unlink()
    assert jobs.run(uneven, sampling={"seed": 1}, limit=2).ran == 2 == len(jobs.read())


def test_no_file_but_the_jobs_own_is_overwritten(jobs, uneven):
    before = uneven.read_bytes()
    (jobs.folder / "link.jsonl").symlink_to(uneven)
    (jobs.folder / "x.state").hardlink_to(uneven)
    for name in ("in.jsonl", "link.jsonl", "x"):
        with pytest.raises(InputError, match="overwrite the input"):
            jobs.run(uneven, name)
    with pytest.raises(InputError, match=r"has no in\.jsonl\.state"):
        jobs.run(["x"], "in.jsonl")
    with pytest.raises(InputError, match="not a job's state"):
        jobs.run(["x"], "x")
    assert uneven.read_bytes() == before


def test_a_running_job_keeps_its_output_to_itself(jobs):
    (jobs.folder / "link.jsonl").symlink_to(jobs.output)
    with claim(jobs.output):
        for name in ("out.jsonl", "link.jsonl"):
            with pytest.raises(InputError, match="a running job"):
                jobs.run(["x"], name)
    assert jobs.run(["x"]).finished == 1


def test_an_edited_output_is_set_aside_and_a_damaged_row_runs_again(jobs, uneven):
    jobs.run(uneven)
    whole, state = jobs.output.read_bytes(), jobs.folder / "out.jsonl.state"
    jobs.output.write_bytes(edited := whole.replace(b'"r5"', b'"mine"'))
    state.write_bytes(state.read_bytes().replace(b'"r20"', b'"r02"'))
    with pytest.warns(JaxinferWarning, match="changed-1"):
        assert jobs.run(uneven).ran == 1
    assert (jobs.output.read_bytes(), (jobs.folder / "out.jsonl.changed-1").read_bytes()) == (whole, edited)


def meddle(patch, action):
    """Runs `action` once, in the middle of a job."""

    def save(self, *arguments, save=Runner._save):
        save(self, *arguments)
        if self.rows == 2:
            action()

    patch.setattr(Runner, "_save", save)


def replace_file(path, contents):
    path.with_name("saved").write_bytes(contents)
    path.with_name("saved").replace(path)


@pytest.mark.parametrize(
    ("action", "kept"),
    [
        (lambda path: replace_file(path, b"mine"), b"mine"),
        (lambda path: replace_file(path, path.read_bytes()), b'{"id": 1'),
        (lambda path: path.write_bytes(b"mine"), b"mine"),
        (Path.unlink, None),
    ],
)
@pytest.mark.parametrize("redo", [None, "length"])
def test_an_output_that_changes_during_a_job_ends_whole(jobs, monkeypatch, action, kept, redo):
    rows = [{"prompt": "a", "max_tokens": count, "ignore_eos": True} for count in (1, 2, 3, 4)]
    jobs.run(rows, "whole.jsonl")
    if redo:
        jobs.run(rows)
    meddle(monkeypatch, lambda: action(jobs.output))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert jobs.run(rows, redo=redo).ran == 4
    assert jobs.output.read_bytes() == (jobs.folder / "whole.jsonl").read_bytes()
    if redo and kept == b'{"id": 1':  # a redo leaves the file alone until its end, so a copy is no change
        assert not caught
    else:
        assert "while the job ran" in str(caught[0].message)
        assert kept is None or (jobs.folder / "out.jsonl.changed-1").read_bytes().startswith(kept)


def test_a_state_that_changes_during_a_job_never_reaches_the_output(jobs):
    rows, state = list("abcd"), jobs.folder / "out.jsonl.state"
    jobs.run(rows, "whole.jsonl")
    whole = (jobs.folder / "whole.jsonl").read_bytes()
    with pytest.MonkeyPatch.context() as patch, pytest.warns(JaxinferWarning, match="state was replaced"):
        meddle(patch, lambda: replace_file(state, b""))
        jobs.run(rows)
    assert jobs.output.read_bytes() == whole
    jobs.output.unlink()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="another program changed"):
        meddle(patch, lambda: state.write_bytes(b""))
        jobs.run(rows)
    assert whole.startswith(jobs.output.read_bytes())


def test_an_edit_without_a_newline_is_not_taken_for_a_torn_line(jobs):
    jobs.run(["a"])
    jobs.output.write_bytes(b"my notes")
    with pytest.warns(JaxinferWarning, match="changed-1"):
        jobs.run(["a"])
    assert (jobs.folder / "out.jsonl.changed-1").read_bytes() == b"my notes"


def test_a_state_that_miscounts_the_rows_is_not_trusted(jobs):
    jobs.run(["a", "b"])
    state = jobs.folder / "out.jsonl.state"
    first, job, *rest = state.read_bytes().splitlines(keepends=True)
    entry = job[9:-1].replace(b'"rows": 2', b'"rows": 3')
    state.write_bytes(b"".join([first, b"%08x %s\n" % (zlib.crc32(entry), entry), *rest]))
    with pytest.raises(InputError, match="the input is different"):
        jobs.run(["a", "b"])


def test_a_resumed_job_keeps_its_plan_whatever_is_free(jobs, tiny_folder, monkeypatch):
    """The memory that is free is stood in for by the cache and context that LLM would choose with it."""
    free, loaded = {"kv_cache": "q8", "context": 512}, {}
    initialize = LLM.__init__

    def choose(self, model, **options):
        loaded.update(free | options)
        initialize(self, model, **free | options | {"progress": False})

    monkeypatch.setattr(LLM, "__init__", choose)
    rows = ["short", "brief " * 20, "long " * 60, "x" * 600]
    jobs.run(rows, "whole.jsonl", {"logprobs": 0}, tiny_folder)
    jobs.run(rows, None, {"logprobs": 0}, tiny_folder, limit=1)
    free.update(kv_cache="f16", context=192)
    with pytest.raises(CapacityError, match=r"line 3 may reach.*only up to 192"):
        jobs.run(rows, None, {"logprobs": 0}, tiny_folder)
    assert loaded["kv_cache"] == "q8" and sorted(saved(jobs)) == [0, 1, 3]
    free.update(context=512)
    jobs.run(rows, None, {"logprobs": 0}, tiny_folder)
    assert jobs.output.read_bytes() == (jobs.folder / "whole.jsonl").read_bytes()


def test_a_resumed_job_keeps_its_hub_revision_and_its_date(jobs, tiny_folder, monkeypatch):
    class Clock(datetime.date):
        today = classmethod(lambda _: datetime.date(2001, 2, 3))

    cache, old, new = jobs.folder / "hub" / "models--owner--tiny", "a" * 40, "b" * 40
    shutil.copytree(tiny_folder, cache / "snapshots" / old)
    write_folder(cache / "snapshots" / new, "nanbeige", seed=1)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(old)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr("jaxinfer.sources.hub_client.list_files", lambda *_: pytest.fail("it is all in the cache"))
    options = {"model": "owner/tiny", "chat_template": "{{ strftime_now('%F') }}{{ messages[0].content }}"}
    with monkeypatch.context() as patch:
        patch.setattr("jaxinfer.batch.run.datetime", type("module", (), {"date": Clock}))
        jobs.run(["a", "b"], limit=1, **options)
    (cache / "refs" / "main").write_text(new)
    with pytest.raises(InputError, match="model is different"):
        jobs.run(["a", "b"], revision=new, **options)
    jobs.run(["a", "b"], **options)
    row = jobs.read()[1]
    assert row["text"] == jobs.llm.generate("2001-02-03b", SamplingParams(max_tokens=6, seed=row["seed"]))[0].text


def test_redo_reruns_only_the_chosen_rows_and_survives_a_kill(jobs):
    rows = [{"prompt": "a", "choices": ["y"]}, {"prompt": "b", "max_tokens": 2}, "{oops", {"prompt": "d"}]
    jobs.run(jobs.write(rows), system="Be brief")
    before, longer = jobs.read(), SamplingParams(max_tokens=9)
    assert [row["finish_reason"] for row in before] == ["stop", "length", "error", "length"]

    with pytest.raises(InputError, match="line 1 of the input has changed"):
        jobs.run(jobs.write([{"prompt": "changed"}, *rows[1:]]), redo="errors")
    source = jobs.write([*rows[:2], {"prompt": "c", "ignore_eos": True}, rows[3]])
    assert jobs.run(source, redo="errors").ran == 1
    assert [new == old for new, old in zip(jobs.read(), before, strict=True)] == [True, True, False, True]

    def save_and_die(*arguments, save=Runner._save):
        save(*arguments)
        raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Runner, "_save", save_and_die)
        run_batch(jobs.llm, source, jobs.output, longer, redo="errors,length")
    assert run_batch(jobs.llm, source, jobs.output, longer, redo=["length", "errors"]).ran == 2
    jobs.run(["a", "b", {"prompt": "c", "ignore_eos": True}, "d"], "long.jsonl", {"max_tokens": 9}, system="Be brief")
    assert jobs.read() == [before[0], *jobs.read("long.jsonl")[1:]]
    assert jobs.run(source, system="Be brief").ran == 0 and not list(jobs.folder.glob("*changed*"))


@pytest.fixture
def stored(jobs):
    """A job that version 1 of the state left unfinished: its third row is done and its second is torn."""
    shutil.copytree(FIXTURE / "version-1", jobs.folder, dirs_exist_ok=True)
    return jobs.folder / "out.jsonl.state"


@pytest.mark.filterwarnings("ignore:the job began with")
def test_version_1_resumes(jobs, stored):
    assert jobs.run(jobs.folder / "in.jsonl").ran == 1
    assert jobs.output.read_bytes() == (FIXTURE / "version-1" / "finished.jsonl").read_bytes()


@pytest.mark.filterwarnings("ignore::jaxinfer.JaxinferWarning")
def test_version_1_resumes_on_an_untidy_table(jobs):
    """The table has a title, a blank row, its header twice, and a row with each kind of error."""
    shutil.copytree(FIXTURE / "version-1-table", jobs.folder, dirs_exist_ok=True)
    assert jobs.run(jobs.folder / "in.csv").ran == 4
    assert jobs.output.read_bytes() == (jobs.folder / "finished.jsonl").read_bytes()


def dated_rows():
    return [{"prompt": "a", "parsed": 1}, {"prompt": "b", "day": datetime.date(2024, 2, 29)}, {"prompt": "c"}]


@pytest.mark.filterwarnings("ignore:the job began with")
@pytest.mark.parametrize("name", ["version-1-list", "version-2"])
def test_a_job_keeps_the_rules_of_its_version(jobs, name):
    """Each version's own code wrote the first row, and then finished.jsonl. Version 1 fails the row with a date."""
    shutil.copytree(FIXTURE / name, jobs.folder, dirs_exist_ok=True)
    assert jobs.run(dated_rows(), sampling={"json_schema": {"type": "boolean"}}).ran == 2
    assert jobs.output.read_bytes() == (jobs.folder / "finished.jsonl").read_bytes()
    jobs.run(dated_rows(), redo="errors")
    assert jobs.output.read_bytes() == (jobs.folder / "finished.jsonl").read_bytes()


def test_a_job_of_version_1_without_an_answer_starts_again(jobs):
    shutil.copytree(FIXTURE / "version-1-list", jobs.folder, dirs_exist_ok=True)
    state = jobs.folder / "out.jsonl.state"
    state.write_bytes(b"".join(state.read_bytes().splitlines(keepends=True)[:2]))
    assert jobs.run(dated_rows(), sampling={"json_schema": {"type": "boolean"}}).errors == 0


@pytest.mark.filterwarnings("ignore:the job began with")
def test_version_2_resumes_labelling(jobs):
    shutil.copytree(FIXTURE / "version-2-labels", jobs.folder, dirs_exist_ok=True)
    first = jobs.output.read_bytes()
    assert run_batch(jobs.llm, dated_rows(), jobs.output, labels=["yes", "no"]).ran == 2
    assert jobs.output.read_bytes().startswith(first) and all(row["label"] for row in jobs.read())


def test_a_job_that_began_with_widened_weights_warns_and_finishes_its_long_rows(jobs):
    """As F16, they left the device room for only 128 tokens, and no setting brings that plan back."""
    model, rows = write_models(jobs.folder, float_tensors(jobs.folder), "IQ4_XS")[0], ["short", "long " * 60]
    with LLM(model, context=512, max_batch=1, progress=False) as llm:
        jobs.run(rows, model=llm, limit=1)
        state = jobs.folder / "out.jsonl.state"
        first, job, rest = state.read_bytes().split(b"\n", 2)
        job = job[9:].replace(b'"device_context": 512', b'"device_context": 128').replace(b", with packed IQ4_XS", b"")
        state.write_bytes(b"%s\n%08x %s\n%s" % (first, zlib.crc32(job), job, rest))
        with pytest.warns(JaxinferWarning, match="with packed IQ4_XS, which may round otherwise"):
            assert jobs.run(rows, model=llm).ran == 1
    assert jobs.read()[1]["prompt_tokens"] > 128 and jobs.read()[1]["error"] is None


def test_the_state_does_not_call_a_widened_type_packed(jobs):
    model = write_models(jobs.folder, float_tensors(jobs.folder), "IQ1_S")[0]
    with pytest.warns(JaxinferWarning, match="lacks kernels"):
        llm = LLM(model, context=64, max_batch=1, progress=False)
    with llm:
        assert _kernels(llm).endswith(", with IQ1_S as Q4_K")


def test_a_later_version_is_refused(jobs, stored):
    stored.write_bytes(stored.read_bytes().replace(b"version 1", b"version 3"))
    with pytest.raises(JaxinferError, match="format version 3"):
        jobs.run(jobs.folder / "in.jsonl")


@pytest.mark.filterwarnings("ignore::jaxinfer.JaxinferWarning")
def test_no_state_crashes_a_job(jobs, stored):
    """Entries are changed under a right checksum, so that the change reaches the parser."""
    first, *entries = stored.read_bytes().split(b"\n")[:-1]
    draw, refused = random.Random(0), 0
    values = [b"null", b"-1", b"1e99", b"9" * 30, b"[]", b"{}", b'"x"', b"true", b"[" * 5000, b"\xff", b"\t"]
    for _ in range(80):
        changed, place = [entry[9:] for entry in entries], draw.choice([0, 0, 1, 2])
        words = changed[place].split(b" ")
        at = draw.randrange(len(words))
        words[at] = draw.choice(values) + words[at][len(words[at].rstrip(b",]}")) :]
        changed[place] = b" ".join(words)
        stored.write_bytes(first + b"\n" + b"".join(b"%08x %s\n" % (zlib.crc32(entry), entry) for entry in changed))
        jobs.output.write_bytes(b"")
        refused += 1
        with suppress(JaxinferError):
            jobs.run(jobs.folder / "in.jsonl")
            refused -= 1
    assert 30 < refused < 80
