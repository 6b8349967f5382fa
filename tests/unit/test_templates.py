"""Templates: what works, what they cannot reach, and how much they may do."""

import asyncio
import threading
import tracemalloc

import pytest

from fullstop.errors import TemplateError
from fullstop.rules.sandbox import without_blocking
from fullstop.rules.templates import Template

INPUTS = {
    "name": "ถ้วย",
    "n": 2,
    "tags": ["b", "a"],
    "size": {"h": 30},
    "code": "{{ 7 * 7 }}",
    "big": "x" * 200_000,
}


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ inputs.name }} x{{ inputs.n + 1 }}\n", "ถ้วย x3\n"),
        ("{{ inputs.code }}", "{{ 7 * 7 }}"),
        ("{{ inputs.tags }} {{ inputs.size }} {{ true }}", '["b", "a"] {"h": 30} true'),
        ("{{ inputs.tags | sort | map('upper') | join(', ') }}", "A, B"),
        ("{% for t in inputs.tags %}{{ loop.index }}.{{ t }} {% endfor %}", "1.b 2.a "),
        ("{% for k, v in inputs.size.items() %}{{ k }}={{ v }}{% endfor %}", "h=30"),
        ("{% for i in range(inputs.n) if i %}{{ i }}{% endfor %}", "1"),
        ("{% if inputs.note %}{{ inputs.note }}{% else %}none{% endif %}", "none"),
        ("{{ inputs.note | default('a') }}{{ inputs.note or 'b' }}{{ inputs.get('note', 'c') }}", "abc"),
        ("{{ 'yes' if inputs.note is defined }}.", "."),
        ("{% set x = inputs.name ~ '!' %}{{ x[:2] }} {{ 'a b'.split()[1] }}", "ถ้ b"),
        ("{{ inputs.name | tojson }} {{ inputs.big | truncate(8) | length }}", '"ถ้วย" 8'),
        ("{{ inputs.tags | select('in', ['a']) | first }} {{ 1.26 | round(1) }}", "a 1.3"),
    ],
)
def test_a_template_renders(source, text):
    assert Template(source).render(INPUTS, {}) == text


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ inputs.name.__class__ }}", "has no field '__class__'"),
        ("{{ inputs['__class__'] }}", "inputs.__class__ is missing"),
        ("{{ inputs.items }}", "inputs.items is missing"),
        ("{{ inputs.name | attr('upper') }}", "there is no filter 'attr'"),
        ("{{ inputs.tags | map(attribute='__class__') | list }}", "has no field '__class__'"),
        ("{{ '{0.__class__}'.format(1) }}", "has no field 'format'"),
        ("{{ inputs.tags.append(1) }}", "has no field 'append'"),
        ("{{ range }}", "only data can be used here"),
        ("{{ range.__init__ }}", "has no field '__init__'"),
        ("{{ range | upper }}", "only data can be used here"),
        ("{{ self }}", "'self' is not defined"),
        ("{{ lipsum() }}", "'lipsum' is not defined"),
        ("{% for i in [1] %}{{ loop._undefined }}{% endfor %}", "has no field '_undefined'"),
        ("{% include 'pyproject.toml' %}", "only if, for and set are available"),
        ("{% import 'os' as os %}", "only if, for and set are available"),
        ("{% macro f() %}1{% endmacro %}", "only if, for and set are available"),
        ("{{ inputs.absent | upper }}", "inputs.absent is missing"),
        ("{{ [inputs.absent] }}", "inputs.absent is missing"),
        ("{{ [inputs.absent] | trim }}", "inputs.absent is missing"),
    ],
)
def test_a_template_reaches_nothing_but_its_data(source, cause):
    with pytest.raises((ValueError, TemplateError), match=cause):
        Template(source).render(INPUTS, {})


TOO_MUCH_WORK = [
    "{{ 'a' * 10**10 }}",
    "{{ 9 ** 999999999 }}",
    "{{ [inputs.big] * 99999 }}",
    "{{ range(10**12) | length }}",
    "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
    "{% for a in inputs.big %}{{ inputs.big }}{% endfor %}",
    "{% for a in inputs.big %}{% if 'y' in inputs.big %}{% endif %}{% endfor %}",
    "{{ inputs.big | replace('x', inputs.big) }}",
    "{{ inputs.big | replace(new=inputs.big, old='x') }}",
    "{{ inputs.big | join(inputs.big) }}",
    "{{ inputs.big | map('replace', 'x', inputs.big) | list }}",
    "{{ 'a' | indent(2000000000, true) }}",
    "{{ 1 | round(-999999999) }}",
    "{{ ('a' * 40000000) | list | length }}",
    "{{ ('ab ' * 4000000).split() | length }}",
    "{% set a = 'aaaaaaaa' %}" + "{% set a = a ~ a %}" * 40,
    "{% set a = [1] %}" + "{% set a = [a, a] %}" * 40 + "{{ a }}",
    "{% set a = 99999 %}" + "{% set a = a * a %}" * 40,
]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        *((source, "does too much work") for source in TOO_MUCH_WORK),
        ("{{ '%2000000000s' % 'a' }}", "% formatting is not available"),
        ("{{ 1" + "+1" * 20_000 + " }}", "nested too deeply"),
        ("{{" + "(" * 20_000 + "1" + ")" * 20_000 + "}}", "nested too deeply"),
    ],
    ids=lambda text: text[:50],
)
def test_a_template_that_does_too_much_is_stopped_in_bounded_memory(source, cause):
    tracemalloc.start()
    try:
        with pytest.raises((ValueError, TemplateError), match=cause):
            Template(source).render(INPUTS, {})
        assert tracemalloc.get_traced_memory()[1] < 200 * 2**20
    finally:
        tracemalloc.stop()


def test_the_limit_is_above_real_use():
    products = [{"sku": str(i), "name": "A gold cup " * 10} for i in range(10_000)]
    source = "{% for p in inputs.products %}{{ loop.index }}. {{ p.sku }}: {{ p.name | trim }}\n{% endfor %}"
    assert Template(source).render({"products": products}, {}).count("\n") == 10_000
    assert len(Template("{{ inputs.photo }}").render({"photo": "x" * 60_000_000}, {})) == 60_000_000


@pytest.mark.parametrize(("count", "on_the_loop"), [(10, True), (20_000, False)])
def test_only_a_quick_template_is_rendered_on_the_event_loop(count, on_the_loop):
    template = Template("{% for i in range(inputs.count) %}{{ i % 2 }}{% endfor %}")

    def render():
        return template.render({"count": count}, {}), threading.current_thread() is threading.main_thread()

    assert asyncio.run(without_blocking(render)) == ("01" * (count // 2), on_the_loop)
