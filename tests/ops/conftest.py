import pytest

from jaxinfer.backends.dispatch import choose_backend
from tests.ops.backends import backend

__all__ = ["backend"]


@pytest.fixture(autouse=True)
def _skip_widened_formats(request):
    """A back end never multiplies a format that it has no kernel for; test_weight_types.py covers what it does."""
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    if "format" in parameters and "backend" in parameters:
        name = request.getfixturevalue("backend")
        if parameters["format"] not in choose_backend(name).kernels.formats:
            pytest.skip("this back end widens the format")


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    """With `--backend`, the `backend` fixture gives that one alone, even if it is not among its usual ones."""
    choice = metafunc.config.getoption("backend")
    marks = metafunc.definition.iter_markers("parametrize")
    if choice and "backend" in metafunc.fixturenames and not any("backend" in mark.args[0] for mark in marks):
        metafunc.definition.add_marker(pytest.mark.parametrize("backend", [choice], indirect=True))
