from jaxinfer.sources.pooling import read_pooling
from jaxinfer.sources.resolve import resolve
from tests.retrieval_models import write_embedder, write_json


def test_a_hub_models_pooling_is_fetched_once(hub, tmp_path):
    folder = write_embedder(tmp_path / "model")
    hub.publish({path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")})
    assert read_pooling(resolve("owner/repo", weights=False)).mode == "last"
    asked = len(hub.requests)
    assert read_pooling(resolve("owner/repo", weights=False)).mode == "last" and len(hub.requests) == asked
    assert "model.safetensors" not in hub.downloads


def test_a_module_lies_within_its_model(tmp_path):
    folder = write_embedder(tmp_path / "model")
    write_json(folder / "modules.json", [{"type": "Pooling", "path": "../model/1_Pooling"}])
    assert "not a folder beside it" in read_pooling(resolve(folder)).problem
