import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_compile_cache(tmp_path_factory):
    """Programs are shared within a run, and the user's own cache is left alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXINFER_CACHE_DIR", str(tmp_path_factory.mktemp("compile-cache")))
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A looped model with a byte-level tokenizer, ChatML and a context of 512."""
    from tests.tiny_models import write_folder

    return write_folder(tmp_path_factory.mktemp("tiny"), "nanbeige")


@pytest.fixture(scope="session")
def tiny_llm(tiny_folder):
    """`tiny_folder` with every default. It is shared, so leave it open and idle."""
    from jaxinfer import LLM

    with LLM(tiny_folder, progress=False) as llm:
        yield llm
