import socket
import subprocess
import sys
from pathlib import Path

import pytest

from jaxinfer import InputError, merge_shards
from tests.ops.backends import slow

PROCESS = """
import pathlib, sys, jax, jaxinfer
address, index, model, rows, output = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address,
    heartbeat_timeout_seconds=1000,
)
jaxinfer.run_batch(model, rows, output, jaxinfer.SamplingParams(max_tokens=6), progress=False)
if index == "0":  # every shard is finished by now
    jaxinfer.merge_shards(pathlib.Path(output).parent.glob("out.shard-?-of-2.jsonl"), output)
"""


def test_shards_merge_into_the_unsharded_bytes(jobs, uneven):
    uneven.write_text(uneven.read_text().replace('"r29"', '"r0"'))  # a duplicate across shards
    jobs.run(uneven, "whole.jsonl")
    paths = [Path(jobs.run(uneven, f"{index}.jsonl", shard=f"{index}/4").output) for index in range(4)]
    summary, whole = merge_shards(paths[::-1], jobs.output), (jobs.folder / "whole.jsonl").read_bytes()
    assert jobs.output.read_bytes() == whole == b"".join(path.read_bytes() for path in paths)
    assert (summary.finished, summary.errors) == (30, 2)
    assert jobs.run(uneven).ran == 0 and jobs.run(uneven, redo="errors").ran == 2


def test_shards_merge_after_the_input_is_corrected(jobs):
    for rows, redo in (([{"promt": "a"}, "b"], None), (["a", "b"], "errors")):
        paths = [jobs.run(rows, f"{index}.jsonl", shard=(index, 2), redo=redo).output for index in range(2)]
    merge_shards(paths, jobs.output)
    jobs.run(rows, "whole.jsonl")
    assert jobs.read() == jobs.read("whole.jsonl")


def test_there_may_be_more_shards_than_rows(jobs):
    paths = [jobs.run(["x"], f"{index}.jsonl", shard=(index, 2)).output for index in range(2)]
    assert merge_shards(paths, jobs.output).finished == 1 == len(jobs.read())


def test_shards_that_do_not_add_up_are_refused(jobs):
    rows = ["a", "b", "c", "d"]
    first, second = (jobs.run(rows, f"{index}.jsonl", shard=(index, 2)).output for index in range(2))
    for others, output, message in [
        ([], jobs.output, "shard 1/2 is missing"),
        ([jobs.run(rows, "a", shard="0/2").output], jobs.output, "given twice"),
        ([jobs.run(rows, "b", shard="1/2", limit=1).output], jobs.output, "not finished"),
        ([jobs.run(rows, "c", {"seed": 1}, shard="1/2").output], jobs.output, "seed was 0"),
        ([jobs.run(rows[::-1], "d", shard="1/2").output], jobs.output, "input is different"),
        ([jobs.folder / "nowhere"], jobs.output, "nowhere.state is missing"),
        ([second], second, "overwrite the input"),
        ([second], jobs.folder / "a", "exists"),
    ]:
        with pytest.raises(InputError, match=message):
            merge_shards([first, *others], output)
    assert not jobs.output.exists()


@slow
def test_each_process_of_jax_distributed_takes_its_own_shard(jobs, uneven, tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = ([sys.executable, "-c", PROCESS, address, index, tiny_folder, uneven, jobs.output] for index in "01")
    processes = [subprocess.Popen(command, cwd=Path(__file__).parents[2]) for command in commands]
    try:
        assert [process.wait() for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    jobs.run(uneven, "whole.jsonl")
    assert jobs.output.read_bytes() == (jobs.folder / "whole.jsonl").read_bytes()
