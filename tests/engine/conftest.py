import pytest

from jaxinfer import LLM
from tests.models.mixed_model import mixed_folder


@pytest.fixture(scope="session")
def mixed_llm(tmp_path_factory):
    """A windowed, a recurrent and a global layer, with a q4 cache. It is shared, so leave it open and idle."""
    with mixed_folder(tmp_path_factory.mktemp("mixed"), "ASB", max_position_embeddings=4096) as (folder, _):
        llm = LLM(folder, kv_cache="q4", progress=False)
    with llm:
        yield llm
