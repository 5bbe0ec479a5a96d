import pytest

from jaxinfer import LLM, JaxinferWarning
from jaxinfer.cli import main
from tests.tiny_models import GOLDEN, read_raw_gguf, write_folder, write_raw_gguf


class WeightsReadError(Exception):
    pass


@pytest.fixture(params=["folder", "gguf"])
def model(request, tmp_path, monkeypatch):
    """It has no tokenizer, and opening its weights raises."""

    def refuse(*_, **__):
        raise WeightsReadError

    monkeypatch.setattr("jaxinfer.engine.startup.open_checkpoint", refuse)
    if request.param == "folder":
        (write_folder(tmp_path) / "tokenizer.json").unlink()
        return str(tmp_path)
    keys, tensors = read_raw_gguf(GOLDEN / "qwen2-q4_0.gguf")
    keys = {key: value for key, value in keys.items() if not key.startswith("tokenizer.")}
    return str(write_raw_gguf(tmp_path / "m.gguf", keys, tensors))


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_a_command_for_text_stops_before_the_weights(model, capsys, command):
    assert main([command[0], model, *command[1:]]) == 1
    assert "has no tokenizer" in capsys.readouterr().err


def test_llm_warns_before_the_weights_and_goes_on(model):
    with pytest.warns(JaxinferWarning, match="has no tokenizer"), pytest.raises(WeightsReadError):
        LLM(model, progress=False)
