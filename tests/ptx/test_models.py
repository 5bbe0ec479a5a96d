import numpy as np
import pytest

from jaxinfer import load_model
from tests.models import test_families
from tests.models.test_golden import NAMES, rms_error
from tests.tiny_models import GOLDEN
from tools.ptx.program import launch_count


@pytest.mark.parametrize("name", NAMES)
def test_golden_logits(backend, name):
    """Activations in f16 have three more bits than llama.cpp's int8."""
    model, golden = load_model(GOLDEN / f"{name}.gguf", backend=backend), np.load(GOLDEN / f"{name}.npz")
    before = launch_count()
    assert rms_error(model, model.init_cache(1, 80), golden) < golden["peer_rms_error"] / 4
    assert launch_count() > before


@pytest.mark.filterwarnings("ignore:.* is multimodal")
@pytest.mark.parametrize("name", ["qwen35-multimodal", "gemma4-multimodal", "lfm2-multimodal", "gemma4"])
def test_families_with_ops_of_their_own(backend, name):
    model, before = load_model(test_families.DATA / f"{name}.gguf", backend=backend), launch_count()
    assert test_families.error(model, name, "logits") < test_families.peer_error(name)
    assert launch_count() > before
