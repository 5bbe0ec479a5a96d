"""Writes rendered.json: what transformers makes of each template here. Needs transformers, but not torch."""

import datetime
import json
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models
from transformers.utils import chat_template_utils

HERE = Path(__file__).parent
DATE = "2026-01-02"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


PARAMETERS = {"type": "object", "properties": {"place": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "°C & <wind>", "parameters": PARAMETERS}}]
QUESTION = turn("user", " Wetter in Köln?\n")
FIRST, SECOND = call("abcdefgh1", place="Köln", days=2), call("abcdefgh2", place='北京\n"x"')
RESULTS = [turn("tool", '{"°C": 3}', tool_call_id="abcdefgh1"), turn("tool", "rain", tool_call_id="abcdefgh2")]
THOUGHT = [QUESTION, turn("assistant", "Cold.", reasoning_content="Hmm."), turn("user", "Sure?")]
CASES = {
    "user": {"messages": [QUESTION]},
    "system": {"messages": [turn("system", "Be brief."), QUESTION]},
    "turns": {
        "messages": [QUESTION, turn("assistant", "<think>\nHmm.\n</think>\n\nCold."), turn("user", "<s>{{ 1 }}")]
    },
    "late system": {"messages": [QUESTION, turn("system", "Be brief.")]},
    "no thinking": {"messages": THOUGHT, "arguments": {"enable_thinking": False}},
    "forget thinking": {"messages": THOUGHT, "arguments": {"preserve_thinking": False}},
    "tools": {"messages": [turn("system", "Be brief."), QUESTION], "tools": TOOLS},
    "one call": {"messages": [QUESTION, turn("assistant", "", tool_calls=[FIRST]), RESULTS[0]], "tools": TOOLS},
    "two calls": {
        "messages": [QUESTION, turn("assistant", "Wait.", tool_calls=[FIRST, SECOND]), *RESULTS],
        "tools": TOOLS,
    },
}
CASES["json calls"] = CASES["two calls"] | {"arguments": {"tool_call_format": "json"}}


class Pinned(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return cls.fromisoformat(DATE)


def render(template, case):
    """None where the template refuses."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>"
    )
    arguments = {"tools": case.get("tools"), "date_string": "02 Jan 2026"} | case.get("arguments", {})
    if "strftime_now" in template:
        del arguments["date_string"]
    try:
        return tokenizer.apply_chat_template(
            case["messages"], chat_template=template, tokenize=False, add_generation_prompt=True, **arguments
        )
    except chat_template_utils.jinja2.TemplateError:
        return None


if __name__ == "__main__":
    chat_template_utils.datetime = Pinned
    rendered = {}
    for path in [*sorted(HERE.glob("*.jinja")), HERE.parent / "nanbeige" / "chat_template.jinja"]:
        template = path.read_text(encoding="utf-8")
        usable = {name: case for name, case in CASES.items() if "tools" in template or "tools" not in case}
        rendered[path.relative_to(HERE.parent).as_posix()] = {name: render(template, c) for name, c in usable.items()}
    contents = {"transformers": transformers.__version__, "date": DATE, "cases": CASES, "rendered": rendered}
    (HERE / "rendered.json").write_text(json.dumps(contents, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")
