import pytest

from jaxinfer.errors import InputError
from jaxinfer.text.chat import budget
from jaxinfer.text.chat.sandbox import Template
from tests.text.vocabularies import byte_chat, user


def repeated(start, step):
    return f"{{% set ns = namespace(x={start}) %}}{{% for _ in range(99) %}}{{% set ns.x = {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in range(9999) %}" + "x" * 9999 + "{% endfor %}",
        "{% set x %}{% for a in range(9999) %}" + "x" * 9999 + "{% endfor %}{% endset %}",
        "{{ 'x' * 10**12 }}",
        "{{ 10**12 * [0] }}",
        "{{ 9**(9**12) }}",
        "{{ 'x'.ljust(10**12) }}",
        "{{ ['x'] | map('center', 10**12) | list }}",
        "{{ 'a\nb' | indent(10**12) }}",
        "{{ [[0]] | tojson(indent=10**12) }}",
        "{{ [0] | batch(10**12, 0) | list }}",
        "{{ 1.5 | round(10**12, 'ceil') }}",
        "{{ '%999999999999d' % 1 }}",
        "{{ '%*d' | format(10**12, 1) }}",
        "{{ '{:999999999999}'.format(1) }}",
        "{{ ('x' * 10**6).replace('x', 'y' * 10**6) }}",
        "{{ ('x' * 10**6).join('y' * 10**6) }}",
        "{{ ('x' * 10**6) | join('y' * 10**6) }}",
        "{{ ('x' * 10**7).strip('y' * 10**6 + 'x') }}",
        "{% set x = 'x' * 10**7 %}{{ " + " ~ ".join("x" * 999) + " }}",
        repeated("'x'", "ns.x + ns.x"),
        repeated("'x'", "ns.x ~ ns.x"),
        repeated("0", "[ns.x, ns.x]"),
        repeated("0", "dict(a=ns.x, b=ns.x)"),
        repeated("9", "ns.x * ns.x"),
    ],
    ids=lambda source: source[:40],
)
def test_runaway_templates_meet_a_limit(source, monkeypatch):
    monkeypatch.setattr(budget, "MAX_STEPS", 30_000)
    with pytest.raises(InputError, match="passed its limit"):
        Template(source).render({})


def test_slow_steps_meet_the_time_limit(monkeypatch):
    monkeypatch.setattr(budget, "MAX_CPU_SECONDS", 0.05)
    with pytest.raises(InputError, match="passed its limit"):
        Template("{% set x = 'x' * 10**7 %}{% for _ in range(99999) %}{{ 'xy' in x }}{% endfor %}").render({})


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{% include 'other.jinja' %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ " + "(" * 9999 + ")" * 9999 + " }}",
        "x" * 300_000,
    ],
    ids=lambda source: source[:40],
)
def test_other_misdeeds_are_input_errors(source):
    with pytest.raises(InputError):
        Template(source).render({"messages": []})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for a, b in [(1, 2), (3, 4)] %}{{ a ~ b }}/{{ loop.length }} {% break %}{% endfor %}", "12/2 "),
        ("{% generation %}{{ 1 + 1 }}{% endgeneration %}", "2"),
        ("{{ {'b': 'é<', 'a': 1} | tojson }}", '{"b": "é<", "a": 1}'),
        ("{{ '{\"a\": {\"b\": %s}}' % 1 }}{{ '{:>3}'.format(2) }}", '{"a": {"b": 1}}  2'),
        ("{{ [1, 2, 3] | select('odd') | map('string') | join(', ') | replace('3', 'x') }}", "1, x"),
        ("{{ '-'.join('abc'[::-1]) }}{{ [[1], [2]] | sum(start=[]) }}{{ missing }}", "c-b-a[1, 2]"),
    ],
)
def test_metering_changes_no_result(source, expected):
    assert Template(source).render({}) == expected


def test_a_long_conversation_is_within_the_limits():
    turns = [user("word " * 200), {"role": "assistant", "content": "Yes."}] * 500
    assert byte_chat("nanbeige").prompt([*turns, user("End")]).text.count("<|im_end|>") == 1002
