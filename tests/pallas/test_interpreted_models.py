import numpy as np
import pytest

from jaxinfer import load_model
from tests.models.test_golden import NAMES, rms_error
from tests.ops.backends import slow
from tests.tiny_models import GOLDEN


@slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", ["interpret", "interpret-mosaic"])
def test_golden_logits(name, backend):
    """Activations in f16 have three more bits than llama.cpp's int8."""
    model, golden = load_model(GOLDEN / f"{name}.gguf", backend=backend), np.load(GOLDEN / f"{name}.npz")
    assert rms_error(model, model.init_cache(1, 80), golden) < golden["peer_rms_error"] / 4
