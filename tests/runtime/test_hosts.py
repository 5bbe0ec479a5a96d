"""One model split over two processes of `jax.distributed`, which talk on loopback alone."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

from jaxinfer import SamplingParams

PROCESS = """
import functools, json, sys, jax, psutil
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

address, index, model, output = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address,
    heartbeat_timeout_seconds=1000,
)
# By itself, JAX would have the collectives listen on the host name's address.
gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
xla_bridge.register_backend_factory("cpu", functools.partial(xla_bridge.make_cpu_client, gloo), fail_quietly=False)

from jaxinfer import LLM, JaxinferError, SamplingParams, run_batch

def refusal(call):
    try:
        call()
    except JaxinferError as error:
        return str(error)

report = {
    "replicas": refusal(lambda: LLM(model, replicas=2)),
    "options": refusal(lambda: LLM(model, devices=2, context=100 + int(index), progress=False)),
}
with LLM(model, devices=2, memory=f"{1 + int(index)}00MiB", progress=False) as llm:
    report["prompts"] = refusal(lambda: llm.generate(f"process {index}"))
    params = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=0)
    results = llm.generate(["one two " * 20, "b"], params)
    report["answers"] = [(r.seed, r.prompt_tokens, r.tokens, [entry.logprob for entry in r.logprobs]) for r in results]
    report["job"] = refusal(lambda: run_batch(llm, ["a", "b"], output, params))
    report["memory"] = llm.plan.memory
    shards = [shard for leaf in jax.tree.leaves(llm.engine.runner.model) for shard in leaf.addressable_shards]
    report["weights"] = sum(shard.data.nbytes for shard in shards)
addresses = [end.ip for link in psutil.Process().net_connections() for end in (link.laddr, link.raddr) if end]
assert addresses and all(ip.endswith("127.0.0.1") for ip in addresses), addresses
with open(f"{output}.{index}", "w") as file:
    json.dump(report, file)
"""


def test_two_processes_share_one_model(tiny_folder, tiny_llm, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    commands = ([sys.executable, "-c", PROCESS, address, index, tiny_folder, tmp_path / "out"] for index in "01")
    processes = [subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment) for command in commands]
    try:
        assert [process.wait() for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (json.loads((tmp_path / f"out.{index}").read_text()) for index in "01")
    assert first == second  # the seeds too, which nobody gave
    assert first["memory"] == 100 << 20
    assert first["weights"] < 0.55 * tiny_llm.plan.device["weights"]
    assert "replicas need all their devices in this process" in first["replicas"]
    assert "different models or memory plans" in first["options"]
    assert "asked for different things" in first["prompts"]
    assert "cannot be split across processes" in first["job"]
    for _, prompt, tokens, logprobs in first["answers"]:
        (alone,) = tiny_llm.generate(prompt + tokens, SamplingParams(max_tokens=1, prompt_logprobs=0))
        expected = [entry.logprob for entry in alone.prompt_logprobs[len(prompt) :]]
        np.testing.assert_allclose(logprobs, expected, atol=0.01)
