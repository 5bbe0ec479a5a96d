import numpy as np
import pytest

from jaxinfer import load_model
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
