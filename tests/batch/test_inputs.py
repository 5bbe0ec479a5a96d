import json
import os
import re
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer import InputError, JaxinferWarning
from jaxinfer.batch.inputs import read_rows
from jaxinfer.batch.readers.lines import Row
from jaxinfer.batch.records import Schema

PROMPTS = ['Één, "twee"; drie', "two\nlines"]
ROWS = [{"id": "a", "prompt": PROMPTS[0], "temperature": 0.5}, {"id": "b", "prompt": PROMPTS[1]}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt,temperature\na,"Één, ""twee""; drie",0.5\nb,"two\nlines",\n'
SEMICOLONS = 'id;prompt;temperature\na;"Één, ""twee""; drie";0,5\nb;"two\nlines";\n'
TSV = 'id\tprompt\ttemperature\na\tÉén, "twee"; drie\t0.5\nb\t"two\nlines"\n'
SAME = {
    "a.jsonl": JSONL,
    "blank.jsonl": "\n  \n" + JSONL.replace("}\n", "}\n\n").rstrip(),
    "joined.jsonl": JSONL.replace("}\n", "}\n\ufeff", 1) + "\x1a",
    "case.JSONL": JSONL.replace('"prompt"', '"Prompt"').replace('"id"', '"ID"'),
    "jsonl.txt": JSONL,
    "jsonl.json": JSONL,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "trailing-comma.json": json.dumps(ROWS)[:-1] + ",]",
    "fenced.json": f"// exported\n```json\n{json.dumps(ROWS, indent=2)}\n```\n",
    "fenced-line.json": f"```json\n{json.dumps(ROWS)}\n```\n",
    "remarks.jsonl": f"# two rows\n{JSONL}// end\n",
    "fenced.csv": f"```csv\n{CSV}```\n",
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": CSV,
    "semicolons.csv": "sep=;\n" + SEMICOLONS + ";;\n",
    "title.csv": "Prompt,,\n,,\n\n" + CSV.replace("id,prompt,temperature", "ID , Prompt,TEMPERATURE"),
    "long-title.csv": "Prompt, answer and notes\n\n" + SEMICOLONS,
    "spaced.csv": 'id, prompt, temperature\na, "Één, ""twee""; drie", 0.5\nb, "two\nlines", \n',
    "joined.csv": CSV.replace("0.5\n", "0.5\nid,prompt,temperature\n"),
    "a.tsv": TSV,
    "excel.txt": TSV,
}


@pytest.fixture
def read(tmp_path):
    def read(name, contents, template=None, format=None, **options):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return list(read_rows(tmp_path / name, format, Schema(template, ()), **options))

    return read


@pytest.fixture
def said():
    """Takes the warnings so far, as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: "\n".join(str(caught.pop(0).message) for _ in range(len(caught)))


@pytest.mark.filterwarnings("ignore::jaxinfer.JaxinferWarning")
@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_rows(read, name):
    schema = Schema(None, ())
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            rows = read(name, SAME[name].replace("\n", newline).encode(encoding))
            found = [(schema.id_of(row), schema.record(row).prompt, schema.record(row).sampling) for row in rows]
            assert found == [("a", PROMPTS[0], {"temperature": 0.5}), ("b", PROMPTS[1], {})], (encoding, newline)
            assert not any(map(schema.extras, rows))


@pytest.mark.parametrize(
    ("name", "contents", "line", "message"),
    [
        ("a.jsonl", '{"prompt":"a"}\n\n{"prompt":"x"\n{"prompt":"b"}', 3, "not valid JSON"),
        ("a.jsonl", '{"prompt":"a"}\n7\n{"prompt":"b"}', 2, "a row is an object"),
        ("a.jsonl", '{"prompt":"a"}\n{"prompt":"x","prompt":"y"}\n{"prompt":"b"}', 2, "appears twice"),
        ("a.jsonl", '{"prompt":"a"}\n' + "[" * 100_000 + '\n{"prompt":"b"}', 2, "nests deeper than 64"),
        ("a.jsonl", '{"prompt":"a"}\n{"n":' + "9" * 5000 + '}\n{"prompt":"b"}', 2, "digits"),
        ("a.json", '[\n{"prompt":"a"},\n{"prompt":\noops},\n"b"]', 3, "not valid JSON"),
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', 3, "quote"),
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,"b"\n', 3, "quote"),
        ("a.csv", "id,prompt\n1,a\n2,one, two\n3,b\n", 3, "3 cells and the header has 2"),
        ("a.csv", "id,prompt\n1,a\n2,café\n3,b\n".encode("cp1252"), 3, "not UTF-8"),
        ("a.txt", "a\ncafé\nb\n".encode("cp1252"), 2, "not UTF-8"),
        ("a.txt", "a\nhalf an emoji \ud83d\nb\n".encode("utf-16", "surrogatepass"), 2, "after 'half an emoji '"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_spoils_no_other(read, name, contents, line, message):
    before, bad, after = read(name, contents, bad_bytes_allowed=True)
    assert (before.fields["prompt"], before.error, after.fields["prompt"], after.error) == ("a", None, "b", None)
    assert bad.line == line and message in bad.error


@pytest.mark.parametrize("first", ["[", "[oops", '[{"role": "user", "content": "x"}', '[{"role": "user",'])
@pytest.mark.parametrize("rest", ['{"prompt":"a"}\n{"prompt":"b"}\n', '"a"\n\n"b"\n"c"'])
def test_json_lines_may_start_with_a_broken_bracket(read, first, rest):
    bad, *rows = read("a.jsonl", f"{first}\n{rest}")
    assert bad.line == 1 and "not valid JSON" in bad.error
    assert [(row.fields, row.error) for row in rows[:2]] == [({"prompt": "a"}, None), ({"prompt": "b"}, None)]


@pytest.mark.parametrize("contents", ['[\n"a"\n,"b"\n]', '["a",\n"b"\n]', '["a", {"prompt":\n"b"\n}]'])
def test_an_array_with_a_whole_value_on_its_second_line_stays_an_array(read, contents):
    assert [row.fields for row in read("a.jsonl", contents)] == [{"prompt": "a"}, {"prompt": "b"}]


@pytest.mark.parametrize("table", [CSV, SEMICOLONS])
def test_a_titled_table_is_found_under_any_name(read, said, table):
    assert [row.fields["prompt"] for row in read("a.txt", f"Questions, March\n\n{table}")] == PROMPTS
    assert re.search("line 3 of .* is taken for a table's header.*--format lines\nskipped lines 1 to 2", said())


@pytest.mark.parametrize("lines", [["Text, or pictures?", "Yes, both", "No", "Why"], ["text", "a", "b"]])
def test_lines_that_may_be_a_table_are_reported(read, lines):
    with pytest.warns(JaxinferWarning, match="may be a table's header.*--format csv"):
        assert [row.fields["text"] for row in read("a.txt", "\n".join(lines), "{text}")] == lines


def test_a_row_has_a_size_limit(read, monkeypatch):
    monkeypatch.setattr("jaxinfer.batch.readers.lines.MAX_ROW_CHARACTERS", 1000)
    large, small = read("a.txt", "x" * 200_000 + "\nb\n")
    assert "more than" in large.error and small == Row(2, {"prompt": "b"})


@pytest.mark.parametrize(
    ("name", "contents", "template", "message"),
    [
        ("a.csv", "question,answer\nq,a\n", None, "no column named prompt.*question,answer.*--template"),
        ("a.csv", "question,answer\nq,a\n", "{text}", "no header with the template's 'text'"),
        ("a.csv", "prompt,x,x\nq,a,b\n", None, "two columns named 'x'"),
        ("a.csv", "prompt,temprature\nq,1\n", None, "did you mean 'temperature'"),
        ("a.csv", b"PK\x03\x04rest", None, "spreadsheet"),
        ("a.csv", b"\x01\x00\x00\x00\x07", None, "not text"),
        ("a.csv", "prompt\nx\n".encode("utf-16")[:-1], None, "not text in UTF-16.*cut off"),
        ("a.json", '[{"prompt":"a"},\n{"prompt"', None, "ends inside the row at line 2"),
        ("a.json", '[{"prompt":"a"},\n{"prompt":"b"}', None, "ends inside the row at line 2"),
        ("a.json", '[{"prompt":"a"}]]', None, "brackets"),
        ("a.txt", "x\n", "{a} {b}", "plain lines"),
        ("a.csv", 'question,answer\nq,"one\ntext\ntwo"\n', "{text}", "no header"),
        ("a.csv", "review\nGood for: calls; text; photos\nCheap; works\n", "{text}", "no header"),
        ("a.json", '{"text":["first","second"]}', "{text}", "saved by columns"),
        ("a.json", '{"id":{"0":1,"1":2},"prompt":{"0":"a","1":"b"}}', None, "saved by columns"),
        ("a.json", json.dumps({"data": [{"prompt": "a"}]}, indent=1), None, "one object of lists"),
        ("a.json", '{"prompt":["a","b"]}', None, "saved by columns"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(read, name, contents, template, message):
    with pytest.raises(InputError, match=message):
        read(name, contents, template)


@pytest.mark.filterwarnings("ignore:.*may be a table")
def test_plain_lines_and_a_single_column_stay_text(read):
    lines = [" one, two; three", "prompt, please", "{not json}", "a\u2028b", "a\0b"]
    assert [row.fields for row in read("a.txt", "\n".join(lines))] == [{"prompt": line} for line in lines]
    assert [row.fields["prompt"] for row in read("a.csv", 'prompt\none, two\n"3,4"\n')] == ["one, two", "3,4"]
    assert read("a.txt", '{"a": 1}\n', "{text}", "lines") == [Row(1, {"text": '{"a": 1}'})]


@pytest.mark.parametrize(
    ("name", "contents", "prompts"),
    [
        ("a.csv", 'id,prompt\n1,"a\n\n \nb"\n', ["a\n\n \nb"]),
        ("a.csv", "prompt\na\nfix this; prompt\nb\n", ["a", "fix this; prompt", "b"]),
        ("a.csv", 'prompt\na\n"Dear sir,\nbe kind, prompt\nbye"\n', ["a", "Dear sir,\nbe kind, prompt\nbye"]),
        ("a.csv", "id,prompt,x\n1,a\n2,prompt,y\n3,b,z\n", ["a", "prompt", "b"]),
        ("a.csv", "prompt\na\nFor: x; prompt; y\nb; c\n", ["a", "For: x; prompt; y", "b; c"]),
        ("a.csv", "prompt\n\nx;prompt\nb\n", ["x;prompt", "b"]),
        ("a.csv", "prompt\nx,prompt\nb,c\n", ["x,prompt", "b,c"]),
        ("a.csv", "prompt\napple\nprompt\nzebra\n", ["apple", "prompt", "zebra"]),
        ("a.csv", ",prompt\n0,prompt\n1,b\n", ["prompt", "b"]),
        ("a.csv", '"Notes:\nid,prompt\n",\nprompt,x\na,b\n', ["a"]),
        ("a.csv", '"Asked\nby",prompt\nme,a\n', ["a"]),
        ("a.csv", "Prompt,,\nMarch,,\nid,prompt,x\n1,a\n", ["a"]),
        ("a.csv", "title\n" * 29 + "prompt\na\n", ["a"]),
        ("a.json", '[{"prompt": ["a"]}]', [["a"]]),
        ("a.json", '{"prompt": [1, 2]}', [[1, 2]]),
        ("a.tsv", 'id\tprompt\n1\t"def f():\n\tpass"\n', ["def f():\n\tpass"]),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxinfer.JaxinferWarning")
def test_no_cell_is_changed_or_taken_for_structure(read, name, contents, prompts):
    assert [(row.fields["prompt"], row.error) for row in read(name, contents)] == [(p, None) for p in prompts]


@pytest.mark.parametrize(
    "lines",
    [
        ["Define these: token, prompt, context", "Compare cats, dogs, and fish", "Name three rivers, briefly"],
        ["Hello", "Define token, prompt, context", "Compare cats, dogs, and fish"],
        ["Define token, prompt, context"],
        ['{"a": 1} convert this to YAML', "Second prompt", "# third"],
        ['{"a": 1}', '{"b": 2}', "Compare these"],
        ['["a", "b"] is a list', "[INST] Hi"],
    ],
)
def test_a_file_that_is_not_regular_from_its_start_is_lines(read, said, lines):
    assert [row.fields["prompt"] for row in read("a.txt", "\n".join(lines))] == lines
    assert "give --format" in said()


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "id,prompt\n\n1,a\n", r"\Z"),
        ("a.jsonl", '{"prompt": "a", "max_tokens": 3, "system": "x"}', r"\Z"),
        ("a.txt", "[INST] a", r"\Z"),
        ("a.txt", '{"prompt": "a"}', ".* is read as JSON.*--format lines"),
        ("a.txt", "id,prompt\n1,a\n", "line 1 of .* is taken for a table's header.*--format lines"),
        ("a.csv", "Report\nMarch\nid,prompt\n1,a\n", r"skipped lines 1 to 2 of .*'Report'.*header at line 3"),
        ("a.csv", "id,prompt\n,\n1,a\nid,prompt\n", "skipped line 2 and 1 more"),
        ("a.csv", 'prompt\n""\na\n', "skipped line 2 of"),
        ("a.csv", "Prompt\nid,prompt\n", "line 1 of .* is taken for the header; if line 2 is"),
        ("a.csv", "prompt,stop,Top P\na,b,1\n", ".*'stop' sets stop; 'Top P' sets top_p.*--keep stop --keep 'Top P'"),
        ("a.jsonl", '{"prompt": "a", "N": 2}', ".*'N' sets n.*--keep N"),
        ("a.jsonl", '{"items": ["a", "b"]}', ".*saved by columns"),
    ],
)
def test_the_run_says_what_it_assumed_and_skipped(read, said, name, contents, message):
    for _ in range(2):  # a dry run does not use the message up
        assert len(read(name, contents)) == 1
        assert re.match(message, said())


@pytest.mark.parametrize("source", ["text,System\nBroken,Windows\n", [{"text": "Broken", "System": "Windows"}]])
def test_a_system_column_is_named_and_can_be_kept(jobs, said, source):
    source = jobs.write([source], "in.csv") if isinstance(source, str) else source
    options = {"template": "Fix: {text}", "system": "Be brief", "dry_run": True}
    assert "system\nWindows" in jobs.run(source, **options).first_prompt
    assert re.search("'System' sets the system prompt, in place of --system.*--keep System", said())
    assert "system\nBe brief" in jobs.run(source, keep=["System"], **options).first_prompt and not said()


@pytest.mark.parametrize(
    ("name", "contents"),
    [("a.csv", "prompt\n{}\n"), ("a.txt", "{}\n"), ("a.jsonl", '"{}"\n'), ("a.txt", '{{"prompt": "{}"}}\n')],
)
@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "“café” €"), ("shift_jis", "日本語")])
def test_another_encoding_is_refused_until_it_is_named(read, said, name, contents, encoding, text):
    data = contents.format(text).encode(encoding)
    with pytest.raises(InputError, match=r"is not text in UTF-8 at .*--encoding"):
        read(name, data)
    assert not said()
    assert [row.fields for row in read(name, data, encoding=encoding)] == [{"prompt": text}]


def test_bad_bytes_far_down_stop_a_job_before_its_first_row(jobs):
    (source := jobs.folder / "in.csv").write_bytes(b"prompt\n" + b"a\n" * 9000 + b"caf\xe9\n")
    with pytest.raises(InputError, match=r"caf\\xe9.*--encoding.*--keep-going"):
        jobs.run(source)
    assert not jobs.output.exists()
    source.write_bytes(b"prompt\na\ncaf\xe9\n")
    assert jobs.run(source, "named.jsonl", encoding="Windows-1252").errors == 0
    assert jobs.run(source, keep_going=True, limit=1).finished == 1
    assert jobs.run(source).errors == 1  # a job that has begun resumes


@pytest.mark.parametrize(("source", "encoding"), [("in.csv", "klingon"), ("in.csv", "hex"), (["a"], "cp1252")])
def test_an_encoding_that_cannot_apply_is_refused(jobs, source, encoding):
    with pytest.raises(InputError, match="encoding"):
        jobs.run(source, encoding=encoding)


def test_a_pipe_is_read_like_a_file(said):
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(CSV.encode("utf-16"))
        rows = read_rows(Path(f"/dev/fd/{reader}"), None, Schema(None, ()))
        assert [row.fields["prompt"] for row in rows] == PROMPTS


def test_a_stray_quote_that_joins_rows_is_reported(read):
    with pytest.warns(JaxinferWarning, match="one row of lines 2 to 4"):
        read("a.tsv", 'id\tprompt\n1\t"Twas\n2\ta\n3\tof 5"\n')


VALUES = st.recursive(st.text('"\\[]{},\n é', max_size=6), lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.text('a"]', max_size=2), VALUES, max_size=3), min_size=1, max_size=4), st.data())
def test_an_array_splits_into_its_rows_wherever_its_pieces_end(tmp_path_factory, rows, data):
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(json.dumps(rows, indent=data.draw(st.sampled_from([None, 1]))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxinfer.batch.readers.lines.PIECE", data.draw(st.integers(1, 9)))
        assert [(row.fields, row.error) for row in read_rows(path, None, Schema(None, ()))] == [(r, None) for r in rows]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*map(str.encode, '[]{}",:;\\\n\r\t\0 1'), b"prompt", b'"prompt"', b"\xff", b"\xfe"])),
    st.sampled_from(["a.json", "a.csv", "a.txt"]),
)
@pytest.mark.filterwarnings("ignore::jaxinfer.JaxinferWarning")
def test_any_bytes_give_rows_or_a_refusal(tmp_path_factory, pieces, name):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(b"".join(pieces))
    try:
        lines = [row.line for row in read_rows(path, None, Schema(None, ()))]
    except InputError as error:
        assert name in str(error)
    else:
        assert lines == sorted(lines)


@pytest.mark.parametrize(
    ("cells", "sampling"),
    [
        (
            {"Max Tokens": " 12 ", "topP": "0,25", "ignore-eos": "TRUE"},
            {"max_tokens": 12, "top_p": 0.25, "ignore_eos": True},
        ),
        ({"stop": '["a", "b"]', "logit_bias": '{"1": 2}'}, {"stop": ["a", "b"], "logit_bias": {"1": 2}}),
        ({"stop": "[1]", "regex": "[1]"}, {"stop": "[1]", "regex": "[1]"}),
        ({"max_tokens": "1,000", "seed": "1.000"}, {"max_tokens": "1,000", "seed": "1.000"}),  # refused later
    ],
)
def test_cells_become_settings(cells, sampling):
    assert Schema(None, ()).record(Row(1, {"prompt": "7", **cells})).sampling == sampling


@pytest.mark.parametrize("name", ["temprature", "max_token", "max_new_tokens", "repetition_penality", "system_prompt"])
def test_a_misspelt_setting_is_an_error_unless_it_is_kept(name):
    row = Row(1, {"prompt": "x", name: 1})
    with pytest.raises(InputError, match="did you mean"):
        Schema(None, ()).record(row)
    assert Schema(None, [name]).record(row).sampling == {}


@pytest.mark.parametrize("name", ["speed", "stpo", "top_q", "temp"])
def test_a_name_that_may_be_data_is_carried_with_a_warning(name, monkeypatch):
    monkeypatch.setattr("jaxinfer.errors._warned", set())
    with pytest.warns(JaxinferWarning, match=f"{name}.*did you mean"):
        Schema(None, ()).record(Row(1, {"prompt": "x", name: 1}))


@pytest.mark.parametrize("template", ['{"a": {"b": {"c": 1}}} {x} {{y}}', '{{"a": {{"b": {{"c": 1}}}}}} {x} {{y}}'])
def test_nested_json_in_a_template_keeps_its_braces(template):
    assert Schema(template, ()).record(Row(1, {"x": "z"})).prompt == '{"a": {"b": {"c": 1}}} z {y}'


def test_a_template_takes_any_field_and_leaves_json_alone():
    schema = Schema('{Full Text}/{n} as {"a": 1} {{x}}', ())
    record = schema.record(Row(1, {"full_text": "{n}", "n": 3}))
    assert (record.prompt, record.sampling) == ('{n}/3 as {"a": 1} {x}', {})
    with pytest.raises(InputError, match="needs 'n'"):
        schema.record(Row(1, {"full_text": "x"}))
