import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxinfer import JaxinferWarning, load_model
from jaxinfer.runtime import stored_programs
from jaxinfer.runtime.stored_programs import StoredPrograms
from tests.models.test_families import DATA
from tests.ops.backends import needs_kernels

pytestmark = needs_kernels
X = jax.ShapeDtypeStruct((3,), np.float32)
START = """
import json, sys, jax
from jaxinfer import LLM, SamplingParams
events = []
jax.monitoring.register_event_duration_secs_listener(lambda *_, fun_name=None, **__: events.append(fun_name))
llm = LLM(sys.argv[1], backend="cpu", expert_placement=sys.argv[2], progress=False)
(result,) = llm.generate([5, 6, 7], SamplingParams(max_tokens=20, seed=1, ignore_eos=True))
print(json.dumps([result.tokens, [name for name in events if name]]))
"""


def store(folder, recipe=X):
    return StoredPrograms(folder, recipe, jax.devices("cpu")[0])


@pytest.fixture(scope="module")
def triple():
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(lambda x: {"tripled": 3 * x}).lower(X).compile()


@pytest.mark.parametrize("experts", ["auto", "host"])
def test_a_second_process_traces_nothing_and_gives_the_same_tokens(tiny_folder, tmp_path, experts):
    model = DATA / "granitemoe.gguf" if experts == "host" else tiny_folder

    def start(hash_seed):
        environment = os.environ | {"JAXINFER_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", START, str(model), experts]
        return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))

    (cold_tokens, cold_events), (warm_tokens, warm_events) = start("1"), start("2")
    assert {"forward", "decode"} <= set(cold_events) - set(warm_events)
    assert warm_tokens == cold_tokens and len(cold_tokens) == 20
    assert experts == "host" or not warm_events  # loading the experts compiles a little


def test_a_setting_that_no_shape_or_repr_shows_makes_another_program(tiny_folder, tmp_path, triple):
    def recipe(config):
        block = replace(model.block, config=config)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), block)

    model = load_model(tiny_folder, backend="cpu")
    first, *others = model.config.layer_specs
    windowed = replace(model.config, layer_specs=(replace(first, mixer=replace(first.mixer, window=7)), *others))
    store(tmp_path, recipe(model.config)).save("triple", triple)
    assert store(tmp_path, recipe(replace(model.config))).load("triple", (X,))
    assert store(tmp_path, recipe(windowed)).load("triple", (X,)) is None


@pytest.mark.parametrize("change", ["source", "flags", "processor"])
def test_another_environment_compiles_again(tmp_path, monkeypatch, triple, change):
    store(tmp_path).save("triple", triple)
    if change == "source":
        monkeypatch.setattr(stored_programs, "_SOURCE_DIGEST", b"edited")
    elif change == "flags":
        monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    else:
        monkeypatch.setattr(stored_programs, "_processor", lambda device: 1)
    assert store(tmp_path).load("triple", (X,)) is None


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + data[98:]])
def test_a_damaged_program_is_written_again(tmp_path, triple, damage):
    store(tmp_path).save("triple", triple)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert store(tmp_path).load("triple", (X,)) is None
    store(tmp_path).save("triple", triple)
    assert store(tmp_path).load("triple", (X,))(np.float32([1, 2, 3]))["tripled"].tolist() == [3, 6, 9]


def test_a_folder_that_cannot_be_written_only_warns(tmp_path, triple):
    with pytest.warns(JaxinferWarning, match="JAXINFER_CACHE_DIR"):
        store(tmp_path / "removed").save("triple", triple)
