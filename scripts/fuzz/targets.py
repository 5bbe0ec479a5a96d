"""What `run.py` feeds, and what must hold whatever it is fed."""

import csv
import json
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from mutations import damage_bytes, damage_gguf, damage_json, damage_value, overwrite
from run import Case, Target
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from table_files import parquet, spreadsheets

from jaxinfer import LLM, JaxinferError, SamplingParams, Tokenizer, merge_shards, run_batch
from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.backends.widening import widen
from jaxinfer.batch.inputs import read_rows
from jaxinfer.batch.records import Schema
from jaxinfer.engine.drafts.planning import DraftPlanner
from jaxinfer.engine.requests import Prompts
from jaxinfer.grammar.choice import ChoiceSampler
from jaxinfer.grammar.constraints import Constraints
from jaxinfer.loaders.assemble import abstract_draft, abstract_model
from jaxinfer.loaders.held import held_tensors
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.loaders.recipes import RECIPES
from jaxinfer.planner.planning import Machine, Options, make_plan
from jaxinfer.runtime.programs import GUESS, Programs
from jaxinfer.sources.gguf_header import read_header
from jaxinfer.sources.resolve import resolve
from jaxinfer.sources.sampling_defaults import sampling_defaults
from jaxinfer.text.chat.template import ChatTemplate
from jaxinfer.text.reply.markup import MARKUPS, TOOL_FORMATS, ReplyFormat
from jaxinfer.text.reply.output import Output
from jaxinfer.text.reply.tool_calls import openai_calls, parse_calls, write_calls
from tests.engine.checks import scheduling
from tests.grammar.replies import Reply
from tests.grammar.test_schemas import ENFORCED, RELAXED
from tests.server.serving import serving
from tests.text.vocabularies import HARMONY, byte_tokenizer
from tests.tiny_models import GOLDEN, hf_config, hf_weights, write_folder

CONVERTED = GOLDEN.parent / "converted" / "version-1.gguf"
GGUFS = [CONVERTED, CONVERTED, *sorted(GOLDEN.glob("*.gguf"))]  # only the first has merges and a template
MIXTURES = [GOLDEN.parent / "families" / name for name in ("qwen3moe", "gemma4moe", "gpt-oss", "gpt-oss-mxfp4")]
DRAFTS, DRAFT_NAMES = GOLDEN.parent / "drafts", ("dspark", "dspark-causal", "dflash", "qwen35", "qwen35moe")
TEXT = "the cat in a hat <|im_end|></s> é\0"
PARAMS = SamplingParams(max_tokens=4, seed=0, logprobs=1, ignore_eos=True)


def read_without_running(model: Path) -> None:
    """All that a model's files meet before a kernel: its spec, plan, tensors, tokenizer, template and grammar."""
    checkpoint = open_checkpoint(model, threads=1)
    config, backend = checkpoint.config, choose_backend("xla")
    held = held_tensors(checkpoint.tensors, backend)
    make_plan(config, checkpoint.tensors, backend, Options(), Machine(True, 1 << 30, 0))
    for name, info in checkpoint.tensors.items():
        chunks = (widen(chunk, info.format, backend.kernels.formats) for chunk in checkpoint.read(name))
        assert sum(chunk.nbytes for chunk in chunks) == held[name].nbytes
    tokenizer = Tokenizer.load(model)
    tokenizer.decode(range(config.vocab_size))
    prompts = Prompts(ChatTemplate(tokenizer), config.vocab_size, config.context, sampling_defaults(resolve(model)))
    prompts.completion(TEXT, SamplingParams(regex="[a-z]+"))
    if prompts.template.available:
        prompts.chat([{"role": "user", "content": TEXT}], PARAMS)


def damaged_gguf(path: Path, draw: Random, sources: list[Path] = GGUFS) -> Path:
    source = draw.choice(sources)
    header, data = read_header(source), source.read_bytes()
    well_formed = draw.random() < 0.75
    path.write_bytes(damage_gguf(header, data, draw) if well_formed else damage_bytes(data, draw, 0, header.data_start))
    return path


@contextmanager
def gguf(folder: Path) -> Iterator[Case]:
    yield lambda draw: read_without_running(damaged_gguf(folder / "model.gguf", draw))


@contextmanager
def safetensors(folder: Path) -> Iterator[Case]:
    """A Hugging Face folder: a shard's header, its index, the configs, and each kind of tokenizer file."""
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
    models = [write_folder(folder / "a", "nanbeige", shards=2), write_folder(folder / "b", "qwen2", rope_scaling=rope)]
    (models[0] / "generation_config.json").write_text('{"eos_token_id": [261, 263], "temperature": 0.5, "top_k": 9}')
    pieces = [("<unk>", 2), ("<s>", 3), ("<|im_end|>", 3), *((f"<0x{byte:02X}>", 6) for byte in range(256)), ("at", 1)]
    proto = ModelProto(
        pieces=[{"piece": text, "score": 0.0, "type": kind} for text, kind in pieces],
        trainer_spec={"model_type": "BPE", "byte_fallback": True},
        normalizer_spec={"add_dummy_prefix": False},
    ).SerializeToString()
    (models[1] / "tokenizer.json").unlink()
    (models[1] / "tokenizer.model").write_bytes(proto)
    rope |= {"mscale": 1.0, "mscale_all_dim": 0.7}
    older = write_folder(folder / "c", weights=hf_weights(hf_config()), tie_word_embeddings=True, rope_scaling=rope)
    bpe = json.loads((older / "tokenizer.json").read_text())["model"]
    (older / "tokenizer.json").unlink()
    (older / "vocab.json").write_text(json.dumps(bpe["vocab"]))
    (older / "merges.txt").write_text("\n".join(["#version: 0.2", *bpe["merges"]]), encoding="utf-8")
    (older / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    models.append(older)
    yield damaged_folders(models)


@contextmanager
def drafts(folder: Path) -> Iterator[Case]:
    """A trained draft's GGUF or folder, and a model's own head: the choice, the plan, the tensors and the trace."""
    backend = choose_backend("cpu", 1)

    def read(path: Path, is_head: bool) -> None:
        target = describe(path if is_head else DRAFTS / "looped.gguf")
        planner = DraftPlanner(target, None, backend, Options(), Machine(True, 1 << 30, 0))
        chosen = planner.plan("auto" if is_head else path)
        if draft := chosen.trained:
            for name, info in draft.tensors.items():
                assert sum(chunk.nbytes for chunk in draft.read(name)) == info.nbytes
            model = abstract_model(target.config, target.tensors, backend)
            model = replace(model, draft=abstract_draft(draft, draft.drafter, backend))
            Programs(model, chosen.plan.sizes, None, "cpu").trace(GUESS, 1)

    folders = [
        damaged_folders([shutil.copytree(DRAFTS / name, folder / name)], partial(read, is_head="qwen" in name))
        for name in DRAFT_NAMES
    ]

    def case(draw: Random) -> None:
        if draw.random() < 0.5:
            return draw.choice(folders)(draw)
        name = draw.choice(DRAFT_NAMES)
        read(damaged_gguf(folder / "draft.gguf", draw, [DRAFTS / f"{name}.gguf"]), "qwen" in name)

    yield case


@contextmanager
def experts(folder: Path) -> Iterator[Case]:
    """Each form in which GGUFs and folders keep experts."""
    in_folder = damaged_folders([shutil.copytree(model, folder / model.name) for model in MIXTURES])
    ggufs = [model.with_suffix(".gguf") for model in MIXTURES[:3]]

    def case(draw: Random) -> None:
        in_folder(draw) if draw.random() < 0.6 else read_without_running(damaged_gguf(folder / "m.gguf", draw, ggufs))

    yield case


def damaged_folders(models: list[Path], read: Callable[[Path], None] = read_without_running) -> Case:
    def case(draw: Random) -> None:
        path = draw.choice(sorted(draw.choice(models).iterdir()))
        clean = path.read_bytes()
        if path.suffix == ".safetensors":
            end = 8 + int.from_bytes(clean[:8], "little")
            table = damage_json(clean[8:end], draw)
            changed = struct.pack("<Q", len(table)) + table + clean[end:]
            changed = changed if draw.random() < 0.8 else damage_bytes(clean, draw, 0, draw.choice([8, end]))
        else:
            changed = (damage_json if path.suffix == ".json" else damage_bytes)(clean, draw)
        path.write_bytes(changed)
        try:
            read(path.parent)
        finally:
            path.write_bytes(clean)

    return case


@contextmanager
def prefix(folder: Path) -> Iterator[Case]:
    """A saved cache. Under a right checksum it may spoil its own prompt, but never another or the pool's accounts."""
    document, other, path = [7 * i % 251 for i in range(150)], [9] * 70, folder / "saved"
    with (
        LLM(CONVERTED, kv_cache="f16", progress=False) as f16,
        LLM(CONVERTED, kv_cache="q4", progress=False) as q4,
    ):
        files, answers = {}, {}
        for llm in (f16, q4):
            llm.save_prefix(document, path)
            files[llm], answers[llm] = path.read_bytes(), llm.generate(other, PARAMS)[0].choices

        def case(draw: Random) -> None:
            llm = draw.choice([f16, q4])
            clean = files[llm]
            end = 24 + int.from_bytes(clean[20:24], "little")
            if sealed := draw.random() < 0.8:
                header = damage_json(clean[24:end], draw) if draw.random() < 0.6 else clean[24:end]
                data = clean[:20] + struct.pack("<I", len(header)) + header + overwrite(clean[end:-4], draw, 0)
                data += struct.pack("<I", zlib.crc32(data))
            else:
                data = damage_bytes(clean, draw, 0, draw.choice([24, end, None]))
            path.write_bytes(data)
            refusal = None
            with scheduling(llm, pages=5) as scheduler:  # so few that the other prompt gets the damaged pages
                try:
                    llm.load_prefix(path)
                except JaxinferError as error:
                    refusal = error
                    assert not scheduler.store.entries
                else:
                    assert sealed or data == clean
                    assert all(0 <= t < llm.tokenizer.vocab_size for _, page in scheduler.store.entries for t in page)
                    llm.generate([document, [8] * 200], PARAMS)
                assert llm.generate(other, PARAMS)[0].choices == answers[llm]
            if refusal:
                raise refusal

        yield case


@contextmanager
def state(folder: Path) -> Iterator[Case]:
    """A job's state. Plain damage must end in the bytes of an unbroken run or a refusal."""
    rows = [{"id": "a", "prompt": "One"}, {"id": "b"}, {"id": "c", "prompt": "Two"}, {"id": "d", "prompt": "Three"}]
    output, stored = folder / "job" / "out.jsonl", folder / "job" / "out.jsonl.state"
    with LLM(CONVERTED, kv_cache="f16", progress=False) as llm:
        output.parent.mkdir()
        run_batch(llm, rows, output, PARAMS)
        run_batch(llm, rows, output, PARAMS, redo="errors")
        whole, (first, *lines) = output.read_bytes(), stored.read_bytes().splitlines(keepends=True)

        def case(draw: Random) -> None:
            kept = lines[: draw.randint(1, len(lines))]  # as a kill leaves it, during the job or the redo
            if sealed := draw.random() < 0.75:
                jobs = [at for at, line in enumerate(kept) if b"\t" not in line]
                at = draw.choice([jobs[-1], draw.randrange(len(kept))])
                parts = kept[at][9:-1].split(b"\t")
                part = draw.randrange(len(parts))
                parts[part] = damage_json(parts[part], draw)
                kept[at] = b"%08x %s\n" % (zlib.crc32(entry := b"\t".join(parts)), entry)
            data = first + b"".join(kept)
            shutil.rmtree(output.parent)
            output.parent.mkdir()
            stored.write_bytes(data if sealed else damage_bytes(data, draw))
            output.write_bytes(whole[: draw.randint(0, len(whole))])
            if draw.random() < 0.3:
                with suppress(JaxinferError):
                    merge_shards([output], output.with_name("merged.jsonl"))
            if draw.random() < 0.3:
                run_batch(llm, rows, output, redo="errors,length")
            summary = run_batch(llm, rows, output, PARAMS)
            assert summary.finished == summary.rows == len(rows)
            assert sealed or output.read_bytes() == whole

        yield case


@contextmanager
def tables(folder: Path) -> Iterator[Case]:
    """A job's input. What `csv.writer` wrote comes back cell for cell, and damage gives rows or a refusal."""
    words = ["prompt", "id", "é", " ", ",", ", ", ";", "\t", "|", '"', "\n", "\n\n", "{", "#"]

    def case(draw: Random) -> None:
        names = draw.sample(["prompt", *["id", "a, b", "two\nlines"][: (more := draw.randrange(4))]], more + 1)
        cells = ("".join(draw.choices(words, k=draw.randrange(5))) + draw.choice(["x", "prompt"]) for _ in range(999))
        rows = [dict(zip(names, cells, strict=False)) for _ in range(draw.choice([1, 2, 5, 70]))]
        path = folder / "rows.csv"
        with path.open("w", encoding=draw.choice(["utf-8", "utf-8-sig", "utf-16"]), newline="") as file:
            writer = csv.DictWriter(file, names, delimiter=draw.choice(",;\t|"))
            writer.writeheader()
            writer.writerows(rows)
        try:
            found = [row.fields for row in read_rows(path, None, Schema(None, ()))]
        except JaxinferError as error:
            raise AssertionError("a sound table was refused") from error
        assert found == rows
        clean = draw.choice([path.read_bytes(), json.dumps(rows, indent=draw.choice([None, 1])).encode()])
        path.write_bytes(damage_bytes(clean, draw))
        path = path.rename(path.with_suffix(draw.choice([".csv", ".json", ".txt"])))
        lines = [row.line for row in read_rows(path, None, Schema(None, ()), None, draw.random() < 0.5)]
        assert lines == sorted(lines)

    yield case


@contextmanager
def tool_calls(_: Path) -> Iterator[Case]:
    """A model's reply and the caller's schemas. Text without a call stays whole, and every call is strict JSON."""
    properties = {"city": {"$ref": "#/$defs/City"}, "days": {"anyOf": [{"type": "integer"}, {"enum": [None, 1.5]}]}}
    schema = {"type": "object", "properties": properties, "$defs": {"City": {"type": ["string", "null"]}}}

    def case(draw: Random) -> None:
        form = draw.choice(list(TOOL_FORMATS.values()))
        arguments = {"city": "Rome", "days": draw.choice(["3", 3]), "more": {"a b": [1.5, None, "it's"]}}
        if draw.random() < 0.3:  # any form takes a call as one object
            call = damage_json(json.dumps({"name": "weather", "arguments": arguments}).encode(), draw)
            data = form.open.encode() + call + form.close.encode()
        else:
            key = draw.choice(list(arguments))
            arguments[key] = damage_value(arguments[key], draw)
            data = write_calls([("weather", arguments)] * draw.choice([1, 2]), form).encode(errors="replace")
        data *= draw.choice([1, 1, 2, 100])
        text = (data if draw.random() < 0.6 else damage_bytes(data, draw)).decode(errors="replace")
        tools = [{"name": "weather", "parameters": schema if draw.random() < 0.5 else damage_value(schema, draw)}]
        rest, calls = parse_calls(text, form, tools)
        assert calls or rest == text
        for each in openai_calls(calls, "seed"):
            assert each["function"]["name"] == "weather"
            arguments = json.loads(each["function"]["arguments"].encode())
            assert isinstance(arguments, dict)
            json.dumps(arguments, allow_nan=False)
        if not calls:
            raise JaxinferError("it stays text")

    yield case


@contextmanager
def replies(_: Path) -> Iterator[Case]:
    """A reply in any family's markup. Any arguments come back as written, and damage makes no stream differ."""
    tokenizer, tools = byte_tokenizer(), ({"name": "f"},)
    letters = [*"ab é😀'\"\\\n:=,(){}[]<", '<|"|>', "<channel|>", "<tool_call|>", "True", "1"]

    def value(draw: Random, depth: int) -> object:
        def word() -> str:
            return "".join(draw.choices(letters, k=draw.randrange(5)))

        kind, count = draw.randrange(4 if depth else 2), draw.randrange(3)
        if kind < 2:
            return word() if kind else draw.choice([None, True, False, 0, -7, 10**30, 2.5, -1e-9, 1e300])
        items = [value(draw, depth - 1) for _ in range(count)]
        return items if kind == 2 else {word(): item for item in items}

    def read(text: str, reply: ReplyFormat, special: bool) -> tuple[object, ...]:
        output = Output(tokenizer, [0], reply=reply)
        for token in tokenizer.encode(text, special=special):
            output.push(token)
        output.finish()
        return output.reasoning, output.text, [json.loads(call["function"]["arguments"]) for call in output.tool_calls]

    def case(draw: Random) -> None:
        markup = draw.choice(list(MARKUPS.values()))
        think, arguments = markup.think, {"a": [value(draw, 3)]}
        reply = ReplyFormat(think, may_open_reasoning=True, tools=tools, tool_format=markup.calls)
        text = f"{think.open}{think.after_open}Hm{think.close}{write_calls([('f', arguments)], markup.calls)}"
        assert read(text, reply, special=True) == ("Hm", "", [arguments]), text
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(text) + 1)
            text = text[:at] + draw.choice([*sorted(reply.markers), *letters]) + text[at + draw.choice([0, 1, 9]) :]
        # A control token arrives whole, and its spelling byte by byte.
        assert read(text, reply, special=True) == read(text, reply, special=False), text

    yield case


@contextmanager
def harmony(_: Path) -> Iterator[Case]:
    """A damaged harmony reply, as far as its masks let it through. No marker leaks, and a grammar's answer fits."""
    tools = [{"name": "f", "parameters": {"properties": {"a": {"enum": [1, 2]}}, "additionalProperties": False}}]
    sound = ["<|channel|>", "analysis", "<|message|>", "Hm", "<|end|>", "<|start|>", "assistant", "<|channel|>"]
    endings = [["final", "<|message|>", "42"], ["commentary", " to=functions.f", "<|message|>", '{"a": 1}']]
    words = [*HARMONY, *sound, *endings[0], *endings[1], " to=", " to=assistant", " json", " ", "\n", "é😀", "{"]

    def case(draw: Random) -> None:
        pieces = [*sound, *draw.choice(endings)] * draw.choice([1, 1, 2, 30])
        for _ in range(draw.randrange(6)):
            at = draw.randrange(len(pieces) + 1)
            pieces[at : at + draw.randrange(2)] = draw.choices(words, k=draw.randrange(3))
        form = draw.choice([{}, {}, {"regex": "[0-9]{2}"}, {"tool_choice": "required"}])
        thinks, budget = draw.random() < 0.8, draw.choice([None, 0, 1, 7])
        reply = Reply("gpt-oss", "bytes", tools, {"enable_thinking": thinks}, thinking_budget=budget, **form)
        for piece in pieces:
            if not reply.sampler.complete:
                reply.write(piece)
        output = reply.wander(draw.randrange(1000)) if form and not reply.sampler.complete else reply.output
        output.finish(cut_off=not form and draw.random() < 0.3)
        assert not any(marker in output.text + output.reasoning for marker in HARMONY), pieces
        (output.text + output.reasoning).encode()
        assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in output.tool_calls)
        if "regex" in form:
            assert len(output.text) == 2 and output.text.isdigit(), pieces
        elif form:
            assert len(output.tool_calls) == 1 and not output.text, pieces

    yield case


@contextmanager
def requests(folder: Path) -> Iterator[Case]:
    """Odd values in any field, sent to a server on loopback. Each gets strict JSON, and none a server error."""
    sampling: dict[str, object] = dict.fromkeys(("min_tokens", "seed", "mirostat", "best_of"), 1)
    sampling |= dict.fromkeys(("top_k", "n", "n_predict", "penalty_window", "thinking_budget"), 2)
    sampling |= dict.fromkeys(("temperature", "top_p", "min_p", "typical_p", "tail_free_z", "repetition_penalty"), 0.9)
    sampling |= dict.fromkeys(("presence_penalty", "frequency_penalty", "mirostat_tau", "mirostat_eta"), 0.5)
    sampling |= {"stop": ["x", "<|im_end|>"], "stop_token_ids": [3], "ignore_eos": True, "temperature_last": True}
    sampling |= {"logit_bias": [[104, 5.0], [97, False]], "stream": True, "stream_options": {"include_usage": True}}
    sampling |= {"bad_words": [], "model": "tiny"}
    schema = {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/A"}, "b": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}},
        "required": ["a"],
        "$defs": {"A": {"anyOf": [{"type": "string", "pattern": "^a+$"}, {"type": "number", "minimum": 0.5}]}},
    }
    forms = [{}, {}, {"regex": "[ab]{2}"}, {"choices": ["a", "hb"]}, {"json_schema": {"$ref": "#"}}]
    forms += [{"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": False}}}]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
        {"role": "assistant", "content": "So"},
    ]
    named = {"type": "function", "function": {"name": "f"}}
    choices = [
        "auto",
        "required",
        named,
        {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}},
    ]
    chat = {"logprobs": True, "top_logprobs": 2, "reasoning_effort": "low", "parallel_tool_calls": False}
    chat |= {"chat_template_kwargs": {"enable_thinking": True, "date": "2026-01-31"}, "continue_final_message": True}

    def some(fields: dict[str, object], draw: Random) -> dict[str, object]:
        return {name: value for name, value in fields.items() if draw.random() < 0.2}

    model = write_folder(folder, "nanbeige", max_position_embeddings=2048)
    with LLM(model, progress=False) as llm, serving(llm, defaults=SamplingParams(max_tokens=8), max_queue=8) as server:

        def case(draw: Random) -> None:
            if draw.random() < 0.6:
                path, body = "/v1/chat/completions", {"messages": messages[: draw.randint(1, 4)], **some(chat, draw)}
                if draw.random() < 0.4:
                    body["tools"] = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
                    body["tool_choice"] = draw.choice(choices)
            else:
                path, body = "/v1/completions", some({"echo": True, "logprobs": 2, "max_tokens": 0}, draw)
                body["prompt"] = draw.choice([TEXT, [1, 2], ["a", [3]]])
            body |= some(sampling, draw) | draw.choice(forms)
            for _ in range(draw.choice([0, 1, 1, 2])):
                name = draw.choice(list(body))
                body[name] = damage_value(body[name], draw)
            data = json.dumps(body).encode()
            status, text, _ = server.send(path, damage_json(data, draw) if draw.random() < 0.1 else data)
            events = [line[6:] for line in text.splitlines() if line.startswith("data: {")] or [text]
            replies = [json.loads(event) for event in events]
            json.dumps(replies, allow_nan=False)
            error = replies[-1].get("error")
            assert status in (200, 400) and not (error and error["type"] == "server_error"), (data[:1500], text[-500:])
            if error:
                raise JaxinferError(error["message"])

        yield case


@contextmanager
def schemas(_: Path) -> Iterator[Case]:
    """A caller's schema, as an answer's form or a tool's parameters. One that is taken can begin and be checked."""
    seeds = [(schema, value) for schema, value, _ in ENFORCED.values()] + [each[1:3] for each in RELAXED]
    shared = Constraints(byte_tokenizer(), byte_tokenizer().vocab_size)

    def case(draw: Random) -> None:
        schema, value = draw.choice(seeds)
        for _ in range(draw.choice([1, 1, 2, 4])):
            schema = damage_value(schema, draw)
        params, reply = SamplingParams(json_schema=schema or {}), ReplyFormat()
        if form := draw.choice([None, "xml", "json", "gemma4", "lfm2"]):
            tools = ({"name": "f", "parameters": params.json_schema},)
            params, reply = SamplingParams(tool_choice="f"), ReplyFormat(tools=tools, tool_format=TOOL_FORMATS[form])
        sampler = ChoiceSampler(params.resolved(), 0, [0], shared, reply)
        assert sampler.mask() is not None and not sampler.error, f"{sampler.error}: {schema}"
        text = json.dumps(value)
        sampler.mismatch(text, [{"function": {"name": "f", "arguments": text}}] if form else [])

    yield case


def generate(model: Path, draw: Random, **options: object) -> None:
    """Prefill over several pages, decode, sampling and scoring. NaN may fail a row, but no id may be out of range."""
    with LLM(model, kv_cache=draw.choice(["f16", "q8", "q4", "q3"]), memory="1GiB", progress=False, **options) as llm:
        size = llm.engine.prompts.vocab_size
        prompts = [[draw.randrange(size) for _ in range(length)] for length in (1, 63, 140)]
        unfiltered = SamplingParams(max_tokens=4, seed=0, top_k=0, typical_p=0.9, repetition_penalty=1.2)
        for result in llm.generate([*prompts, TEXT], [PARAMS, unfiltered, PARAMS, PARAMS]):
            assert (result.error or result.tokens) and all(0 <= token < size for token in result.tokens)


@contextmanager
def weights(folder: Path) -> Iterator[Case]:
    """A GGUF with damaged weights, and often damaged keys, through the kernels."""

    def case(draw: Random) -> None:
        path = folder / "model.gguf"
        path.write_bytes(draw.choice(GGUFS).read_bytes())
        if draw.random() < 0.6:
            damaged_gguf(path, draw)
        if draw.random() < 0.6:
            path.write_bytes(overwrite(path.read_bytes(), draw, read_header(path).data_start))
        generate(path, draw)

    yield case


@contextmanager
def shapes(folder: Path) -> Iterator[Case]:
    """Sound files of sizes that no real model has, through the quantizer and the kernels."""

    def case(draw: Random) -> None:
        kv_heads, widths = draw.choice([1, 2, 3]), [1, 17, 32, 96, 256, 288, 512]
        sizes = {
            "vocab_size": draw.choice([1, 2, 17, 265, 1001]),
            "hidden_size": draw.choice(widths),
            "intermediate_size": draw.choice(widths),
            "num_hidden_layers": draw.choice([1, 2]),
            "num_key_value_heads": kv_heads,
            "num_attention_heads": kv_heads * draw.choice([1, 2, 7, 49]),
            "head_dim": draw.choice([2, 14, 16, 34, 48, 80, 258, 512]),
            "sliding_window": draw.choice([None, None, 1, 63, 65]),
        }
        shutil.rmtree(folder / "model", ignore_errors=True)
        sizes["head_dim"] = min(sizes["head_dim"], 4096 // sizes["num_attention_heads"] & ~1)
        model = write_folder(folder / "model", draw.choice(["llama", "qwen2", "qwen3", "nanbeige", "ouro"]), **sizes)
        generate(model, draw, quantize=draw.choice([None, *RECIPES]))

    yield case


_FILES = gguf, safetensors, drafts, experts, prefix, state, tables, spreadsheets, parquet
TARGETS: dict[str, Target] = {
    target.__name__: target for target in (*_FILES, tool_calls, replies, harmony, schemas, requests, weights, shapes)
}
