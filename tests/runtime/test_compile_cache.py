import jax
import pytest

from jaxinfer import JaxinferWarning
from jaxinfer.runtime.compile_cache import persistent_cache


def compile_something(constant):
    jax.jit(lambda x: x * constant).lower(1.0).compile()


def test_only_the_engines_programs_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE_DIR", str(tmp_path))
    events = []

    def note(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(note)
    try:
        for _ in range(2):
            with persistent_cache():
                compile_something(2.5)
        compile_something(3.5)
    finally:
        jax.monitoring.unregister_event_listener(note)
    assert events.count("/jax/compilation_cache/cache_hits") == 1
    assert len(list(tmp_path.glob("programs/*-cache"))) == 1
    assert jax.config.values["jax_compilation_cache_dir"] is None


@pytest.mark.parametrize(
    ("name", "value"), [("jax_compilation_cache_dir", "mine"), ("jax_enable_compilation_cache", False)]
)
def test_the_users_settings_win(tmp_path, monkeypatch, name, value):
    monkeypatch.setenv("JAXINFER_CACHE_DIR", str(tmp_path))
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        with persistent_cache():
            assert jax.config.values[name] == value
    finally:
        jax.config.update(name, before)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_only_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXINFER_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(JaxinferWarning, match="JAXINFER_CACHE_DIR"), persistent_cache():
        compile_something(4.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: bytes(len(data))])
def test_a_damaged_entry_is_written_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("JAXINFER_CACHE_DIR", str(tmp_path))
    with persistent_cache():
        compile_something(5.5)
    (entry,) = tmp_path.glob("programs/*-cache")
    entry.write_bytes(damaged := damage(entry.read_bytes()))
    for _ in range(2):  # the second reads it, and JAX would warn if it could not
        with persistent_cache():
            compile_something(5.5)
        assert entry.read_bytes() != damaged
