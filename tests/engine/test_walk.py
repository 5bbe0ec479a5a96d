"""The architecture page's walk of one token names all that a decode step runs."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jaxinfer
from jaxinfer import SamplingParams

PACKAGE = Path(jaxinfer.__file__).parent
PAGE = Path(__file__).parents[2] / "docs/internals/architecture.md"


def files_entered(work):
    """The package's files whose functions `work` calls. It gets a thread, which the engine then works in."""
    entered = set()

    def profiled():
        sys.setprofile(lambda frame, event, _: event == "call" and entered.add(frame.f_code.co_filename))
        work()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(profiled).result()
    return {Path(name).relative_to(PACKAGE).as_posix() for name in entered if Path(name).is_relative_to(PACKAGE)}


def test_a_decode_step_enters_only_the_files_of_the_walk(tiny_llm):
    engine = tiny_llm.engine
    request = engine.prompts.completion("Hello", SamplingParams(max_tokens=100, ignore_eos=True, seed=1))
    engine.add(request)
    engine.step()  # the prefill
    entered = files_entered(engine.step)
    assert not request.done
    engine.cancel(request)

    steps = re.findall(r"(?ms)^[1236]\. \*\*.*?(?=^\S)", PAGE.read_text(encoding="utf-8"))
    named = tuple(re.findall(r"`([\w/]+(?:\.py|/))`", "".join(steps)))
    assert "engine/core.py" in entered and len(entered) <= 15
    assert not {name for name in entered if not name.startswith(named)}
