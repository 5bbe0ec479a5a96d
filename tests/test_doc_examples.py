"""The manual's examples run, in order, on a tiny model; its flags exist, and its links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer

from jaxinfer import cli
from tests.tiny_models import write_folder

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]
MODEL = re.compile(r"HuggingFaceTB/SmolLM2-135M-Instruct|model\.gguf")
COMMANDS = typer.main.get_command(cli.app).commands
# These need an extra, or several devices. tests/test_harness.py and the sharding tests cover them.
# Those with an embedding model or a reranker run in tests/engine/reading/test_vectors.py.
NOT_RUN = re.compile(r"import lm_eval|devices=|replicas=|jax\.distributed|Qwen3-Embedding|Qwen3-Reranker")

pytestmark = pytest.mark.filterwarnings("error:.*[Ff]ailed:jaxinfer.JaxinferWarning")


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def python_examples(page):
    return [code for code in re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL) if not NOT_RUN.search(code)]


def shell_examples(page):
    blocks = re.findall(r"```(?:sh|console)\n(.*?)```", text_of(page), re.DOTALL)
    lines = re.findall(r"^(?:\$ )?(?:\w+=\S+ )*jaxinfer ([^|>\n]*)", "".join(blocks).replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokens are bytes, so a prompt with tools needs a long context."""
    return write_folder(tmp_path_factory.mktemp("manual"), num_hidden_layers=2, max_position_embeddings=2048).as_posix()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The files that the examples name."""
    monkeypatch.chdir(tmp_path)
    Path("reviews.csv").write_text("text\nGood\nBad\n")
    Path("rows.jsonl").write_text("".join(json.dumps({"prompt": text, "max_tokens": 2}) + "\n" for text in "ab"))


@pytest.mark.parametrize("page", [page for page in PAGES if python_examples(page)])
def test_python_examples_run(page, model, folder):
    exec(MODEL.sub(model, "\n".join(python_examples(page))), {})


@pytest.mark.parametrize(
    "page", ["README.md", "docs/guide/batch.md", "docs/guide/llama-cpp.md", "docs/guide/loading.md"]
)
def test_shell_examples_run(page, model, folder):
    examples = [words for words in shell_examples(page) if any(map(MODEL.fullmatch, words)) or words[0] == "merge"]
    assert examples
    for words in examples:
        assert cli.main([MODEL.sub(model, word) for word in words]) == 0, words


@pytest.mark.parametrize("page", [page for page in PAGES if shell_examples(page)])
def test_every_shell_example_parses(page):
    for name, *words in shell_examples(page):
        COMMANDS[name].make_context(name, words)


def test_llama_cpps_flags_map_to_ours():
    ours = {flag for command in COMMANDS.values() for p in command.params for flag in (*p.opts, *p.secondary_opts)}
    second_column = re.findall(r"^\|[^|]*\|([^|]*)\|", text_of("docs/guide/llama-cpp.md"), re.MULTILINE)
    named = set(re.findall(r"`(--[\w-]+)", "".join(second_column)))
    assert len(named) > 30 and not named - ours


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", text_of(page)):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w/.~-])(?:jaxinfer|scripts|tests|tools)/[\w./-]*\w", text_of(page))
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_pages_that_the_source_names_exist():
    folders = [ROOT / name for name in ("jaxinfer", "scripts", "tests", "tools")]
    files = [path for folder in folders for path in folder.rglob("*") if path.suffix in {".py", ".sh", ".h", ".cpp"}]
    named = {
        (page, path.name)
        for path in [ROOT / "pyproject.toml", *files]
        for page in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))
    }
    assert named and not [(page, source) for page, source in named if page not in PAGES]


def test_the_readme_lists_every_page():
    assert {"README.md", *re.findall(r"\]\((docs/[\w/-]+\.md)", text_of("README.md"))} == set(PAGES)
