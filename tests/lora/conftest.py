import jax
import pytest

from jaxinfer import LLM, LoRA, load_model
from tests.lora.fixtures import trained


@pytest.fixture(scope="session")
def loaded(tiny_folder):
    return load_model(tiny_folder)


@pytest.fixture(scope="session")
def adapters(loaded):
    """They differ in rank and in their matrices. NumPy draws them, so that stored fixtures stay theirs."""
    key = jax.random.key(0)
    fresh = LoRA.init(loaded, 4, key=key), LoRA.init(loaded, 12, key=key, alpha=6, targets=["v_proj", "up_proj"])
    return {"all": trained(fresh[0], 1), "some": trained(fresh[1], 2)}


@pytest.fixture(scope="session")
def named(tiny_folder, adapters, tmp_path_factory):
    """`tiny_llm` with both adapters, one of them from its folder. It is shared, so leave it open and idle."""
    adapters["some"].save(folder := tmp_path_factory.mktemp("adapter"))
    with LLM(tiny_folder, lora=adapters | {"some": folder}, progress=False) as llm:
        yield llm
