import pytest

from jaxinfer import ModelError
from jaxinfer.sources.adapters import CONFIG, WEIGHTS, find_adapter

PEFT = {CONFIG: b"{}", WEIGHTS: b"weights"}


def test_only_the_adapter_is_fetched_and_the_next_run_needs_no_hub(hub):
    first = hub.publish(PEFT | {"README.md": b"text", "checkpoint-9/optimizer.pt": b"large"})
    folder = find_adapter("owner/repo")
    assert (folder / WEIGHTS).read_bytes() == b"weights" and sorted(hub.downloads) == sorted(PEFT)
    hub.requests.clear()
    assert find_adapter("https://huggingface.co/owner/repo") == folder and not hub.requests
    second = hub.publish(PEFT | {WEIGHTS: b"newer"})
    assert (find_adapter("owner/repo", second) / WEIGHTS).read_bytes() == b"newer"
    assert find_adapter("owner/repo", first) == folder


def test_a_colon_chooses_a_folder_or_a_gguf(hub):
    hub.publish({f"sql/{name}": data for name, data in PEFT.items()} | {"a-f16.gguf": b"f16", "a-q8_0.gguf": b"q8"})
    assert (find_adapter("owner/repo:sql") / WEIGHTS).read_bytes() == b"weights"
    assert find_adapter("owner/repo:Q8_0").read_bytes() == b"q8"
    with pytest.raises(ModelError, match=r"a-f16\.gguf, a-q8_0\.gguf; name one"):
        find_adapter("owner/repo")


def test_a_model_is_not_downloaded_as_an_adapter(hub):
    hub.publish({"config.json": b"{}", "model.safetensors": b"large"})
    with pytest.raises(ModelError, match="not a LoRA adapter"):
        find_adapter("owner/repo")
    assert not hub.downloads
