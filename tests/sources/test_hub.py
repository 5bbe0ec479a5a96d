import json
import re
import shutil
import socket
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from jaxinfer.backends.dispatch import Backend
from jaxinfer.engine.drafts.planning import DraftPlanner
from jaxinfer.errors import CapacityError, InputError, JaxinferWarning, ModelError, UnsupportedError
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.planner.planning import Machine, Options
from jaxinfer.sources import gguf_header, hub_client
from jaxinfer.sources.layout import choose_gguf
from jaxinfer.sources.resolve import resolve
from tests.tiny_models import GOLDEN, hf_config, read_raw_gguf, write_folder, write_raw_gguf

LLAMA3, DRAFTS = GOLDEN / "llama3-q5_k_m.gguf", GOLDEN.parent / "drafts"
SMALL = (GOLDEN / "qwen2-q4_0.gguf").read_bytes()
QUANTS = {"m-Q4_K_M.gguf": SMALL, "m.q8_0.gguf": SMALL + b"\0", "mmproj-m-Q4_K_M.gguf": b"x", "config.json": b"{}"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    extras = {"pytorch_model.bin": b"x", "consolidated.safetensors": b"x", "onnx/config.json": b"x"}
    return contents(write_folder(tmp_path_factory.mktemp("model"), shards=2)) | extras


@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_draft_is_planned_without_its_weights_and_fetched_to_load(hub, is_gguf):
    files = {"d-dspark.gguf": (DRAFTS / "dspark.gguf").read_bytes()} if is_gguf else contents(DRAFTS / "dspark")
    hub.publish(files)
    planner = DraftPlanner(describe(DRAFTS / "looped.gguf"), None, Backend("cpu"), Options(), Machine(True, 1 << 30, 0))
    described = planner.plan("owner/repo")
    assert set(hub.downloads) <= {"config.json"}
    fetched = replace(planner, fetch=resolve).plan("owner/repo")
    assert set(hub.downloads) == set(files) and fetched.trained.source.files and fetched.plan == described.plan


def test_a_folder_is_fetched_once_and_then_needs_no_request(hub, sharded):
    commit = hub.publish(sharded)
    source = resolve("owner/repo")
    assert (source.repo, source.revision, len(source.files)) == ("owner/repo", commit, 2)
    assert set(sharded) - set(hub.downloads) == {"pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"}
    hub.requests.clear()
    assert resolve("owner/repo") == source
    assert resolve("https://huggingface.co/owner/repo", revision=commit).files == source.files
    assert open_checkpoint("owner/repo").config.layers == 2
    assert hub.requests == []
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_a_cache_that_another_tool_filled_needs_no_request(hub):
    hub.publish(QUANTS)
    path = hf_hub_download("owner/repo", "m-Q4_K_M.gguf")
    hub.requests.clear()
    assert resolve("owner/repo").files[0].samefile(path)
    assert hub.requests == []


def test_describing_fetches_no_weights_and_pins_the_revision(hub, sharded):
    first = hub.publish(sharded)
    description = describe("owner/repo", quantize="q8_0")
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    hub.publish(QUANTS)
    checkpoint = open_checkpoint(description.source, quantize="q8_0")
    assert (checkpoint.config, checkpoint.tensors) == (description.config, description.tensors)
    assert resolve(description.source).revision == first


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_gguf_is_described_from_its_first_bytes(hub, monkeypatch, honours_ranges):
    monkeypatch.setattr(gguf_header, "_FIRST_READ", 4096)
    hub.honours_ranges = honours_ranges
    hub.publish({"only.gguf": LLAMA3.read_bytes()})
    remote, local = describe("owner/repo"), describe(LLAMA3)
    assert (remote.config, remote.tensors) == (local.config, local.tensors)
    assert hub.downloads == [] and hub.ranged_bytes < 20_000
    open_checkpoint(remote.source)
    hub.requests.clear()
    assert open_checkpoint("owner/repo").config == local.config
    assert hub.requests == []


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, sharded):
    hub.publish(sharded | {"config.json": json.dumps(hf_config("gemma")).encode()})
    with pytest.raises(UnsupportedError, match="gemma"):
        open_checkpoint("owner/repo")
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_one_quantization_is_fetched_and_a_cached_one_does_not_become_the_default(hub):
    hub.publish(QUANTS)
    assert resolve("owner/repo:Q8_0").files[0].name == "m.q8_0.gguf"
    assert resolve("owner/repo").files[0].name == "m-Q4_K_M.gguf"
    assert hub.downloads == ["m.q8_0.gguf", "m-Q4_K_M.gguf"]
    with pytest.raises(ModelError, match=r"no Q4_K; write owner/repo:CHOICE with one of Q4_K_M, Q8_0$"):
        resolve("owner/repo:Q4_K")


def test_a_split_gguf_in_a_subfolder(hub, tmp_path):
    write_raw_gguf(tmp_path / "m.gguf", *read_raw_gguf(LLAMA3), split_max_tensors=12)
    parts = {f"Q5_K_M/{name}": data for name, data in contents(tmp_path).items()}
    hub.publish(parts | QUANTS)
    assert open_checkpoint("owner/repo:q5_k_m").tensors == describe(LLAMA3).tensors
    assert hub.downloads == sorted(parts)


@pytest.mark.parametrize("lost", ["tokenizer_config.json", "model-00002-of-00002.safetensors"])
def test_an_interrupted_download_is_completed(hub, sharded, lost):
    hub.publish(sharded)
    hub.forbidden = {lost}
    with pytest.raises(ModelError, match=r"HTTP 403.*Awaiting review"):
        resolve("owner/repo")
    hub.forbidden = set()
    assert (resolve("owner/repo").folder / lost).exists()
    assert len(hub.downloads) == len(set(hub.downloads))


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_disk_space_is_checked_first(hub, monkeypatch, lists_sizes):
    hub.lists_sizes = lists_sizes
    hub.publish(QUANTS)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1024))
    with pytest.raises(CapacityError, match=r"takes 2\d\d.\d KiB, but .* only 1.0 KiB free.*HF_HOME"):
        resolve("owner/repo")
    assert hub.downloads == []


@pytest.mark.parametrize("weights", [True, False])
def test_a_gated_repository_is_explained(hub, weights):
    hub.publish(QUANTS)
    hub.gated = True
    with pytest.raises(
        ModelError, match=r"gated: accept its terms at .*/owner/repo, then run `hf auth login`.*Awaiting review"
    ):
        resolve("owner/repo", weights=weights)


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        (401, "Invalid credentials in Authorization header"),
        (401, "Token expired"),
        (403, "No read access"),
        (400, "No"),
    ],
)
def test_the_hubs_own_reason_is_passed_on(hub, status, reason):
    hub.refusal = status, reason
    with pytest.raises(ModelError, match=f"HTTP {status}.*The hub says: '{reason}'"):
        resolve("owner/repo")


def split(stem):
    return [f"{stem}-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.mark.parametrize(
    ("files", "tag", "expected", "warning"),  # what find_best_model in llama.cpp's common/download.cpp takes
    [
        (["m-q4_k_m.gguf", *split("m-q4_k_m"), "m-q8_0.gguf"], "Q4_K_M", "m-q4_k_m-00001-of-00002.gguf", None),
        (["m-f16.gguf", *split("m-f16")], None, "m-f16-00001-of-00002.gguf", None),
        (["m-BF16.gguf", "m-Q8_0.gguf"], None, "m-Q8_0.gguf", "no Q4_K_M, so m-Q8_0.gguf is used.*BF16, Q8_0"),
        (["m-Q5_0.gguf", "m-Q6_K.gguf", "imatrix_m.gguf"], None, "m-Q5_0.gguf", "no Q4_K_M"),
        (["m-UD-Q4_K_XL.gguf", "m-Q4_K_M.gguf"], "q4_k_xl", "m-UD-Q4_K_XL.gguf", None),
        (["m-BF16.gguf", "m-F16.gguf"], "F16", "m-F16.gguf", None),
        (["m-NVFP4.gguf", "m-Q4_K_M.gguf"], "NVFP4", "m-NVFP4.gguf", None),
        (["m-Q4_K_M-f16.gguf", "m-Q8_0.gguf"], "Q4_K_M", "m-Q4_K_M-f16.gguf", None),
        (
            [f"{kind}-x-Q8_0.gguf" for kind in ("dflash", "dspark", "eagle3", "mtp", "x-MTP")],
            "Q8_0",
            "x-MTP-x-Q8_0.gguf",
            None,
        ),
        (["imatrix_unsloth.gguf", "mmproj-F16.gguf", "x.gguf"], None, "x.gguf", None),
        (
            [*split("UD-Q4_K_XL/m-UD-Q4_K_XL"), "m-Q8_0.gguf"],
            "Q4_K_XL",
            "UD-Q4_K_XL/m-UD-Q4_K_XL-00001-of-00002.gguf",
            None,
        ),
        (["a-imatrix-Q8_0.gguf", "b-Q8_0.gguf", "c-Q8_0.gguf"], "Q8_0", "b-Q8_0.gguf", "several files for Q8_0"),
    ],
)
def test_a_tag_resolves_as_in_llama_cpp(recwarn, files, tag, expected, warning):
    assert choose_gguf(files, tag, "owner/repo", is_repository=True) == expected
    assert re.search(warning, str(recwarn.pop().message)) if warning else not recwarn.list


def test_a_tag_never_takes_a_sidecar_but_a_file_name_may():
    files = ["m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf", "m-Q6_K-imatrix.gguf"]
    with pytest.raises(ModelError, match=r"no Q8_0.* one of Q4_K_M$"):
        choose_gguf(files, "Q8_0", "owner/repo", is_repository=True)
    assert choose_gguf(files, files[2], "owner/repo", is_repository=True) == files[2]


def test_a_repository_without_q4_k_m_is_fetched_once(hub):
    hub.publish({"n-Q5_0.gguf": b"x", "n-Q8_0.gguf": SMALL, "mtp-n-Q4_K_M.gguf": b"x"})
    with pytest.warns(JaxinferWarning, match="no Q4_K_M"):
        source = resolve("owner/repo")
    hub.requests.clear()
    assert resolve("owner/repo") == source
    assert (hub.downloads, hub.requests) == (["n-Q8_0.gguf"], [])


@pytest.mark.parametrize("has_tokenizer_json", [True, False])
def test_templates_and_older_tokenizer_files_are_fetched_where_they_are_read(hub, sharded, has_tokenizer_json):
    template, older = "additional_chat_templates/tool_use.jinja", {"vocab.json", "merges.txt"}
    files = {name: data for name, data in sharded.items() if has_tokenizer_json or name != "tokenizer.json"}
    hub.publish(files | {name: name.encode() for name in (template, *older)})
    assert (resolve("owner/repo", weights=False).folder / template).exists()
    assert older & set(hub.downloads) == (set() if has_tokenizer_json else older)


def test_wrong_names_are_explained(hub, sharded):
    hub.publish({name: data for name, data in sharded.items() if "00002-of" not in name})
    with pytest.raises(ModelError, match=r"not on disk, and .* does not offer it"):
        resolve("owner/other")
    with pytest.raises(ModelError, match="no revision 'v9'"):
        resolve("owner/repo", revision="v9")
    with pytest.raises(InputError, match="not a branch, tag or commit"):
        resolve("owner/repo", revision="../x")
    with pytest.raises(ModelError, match=r"no GGUF file.*quantize="):
        resolve("owner/repo:Q4_K_M")
    with pytest.raises(ModelError, match="shard is missing from owner/repo: model-00002"):
        resolve("owner/repo")


def test_offline_mode_is_explained(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        resolve("owner/repo")
    assert hub.requests == []


@pytest.mark.parametrize("accepts", [True, False])
def test_an_unreachable_hub_fails_whatever_the_librarys_timeouts(use_endpoint, monkeypatch, accepts):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**6)
    monkeypatch.setattr(hub_client, "LISTING_TIMEOUT_SECONDS", 0.1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if accepts:
            silent.listen()
        use_endpoint(silent.getsockname()[1])
        with pytest.raises(ModelError, match="cannot be reached"):
            resolve("owner/repo")
    assert not Path(constants.HF_HUB_CACHE).exists()


@pytest.mark.parametrize("progress", [True, False])
def test_progress_bars_follow_the_option(hub, capsys, progress):
    hub.publish(QUANTS)
    resolve("owner/repo", progress=progress)
    assert ("m-Q4_K_M.gguf" in capsys.readouterr().err) == progress
