"""Templates: what works, what they cannot reach, and how much they may do."""

import tracemalloc

import pytest

from fullstop.errors import TemplateError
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
    "source",
    [
        "{{ inputs.name.__class__ }}",
        "{{ inputs['__class__'] }}",
        "{{ inputs.items }}",
        "{{ inputs.name | attr('upper') }}",
        "{{ inputs.tags | map(attribute='__class__') | list }}",
        "{{ '{0.__class__}'.format(1) }}",
        "{{ inputs.tags.append(1) }}",
        "{{ range }}",
        "{{ range.__init__ }}",
        "{{ range | upper }}",
        "{{ self }}",
        "{{ lipsum() }}",
        "{% for i in [1] %}{{ loop._undefined }}{% endfor %}",
        "{% include 'pyproject.toml' %}",
        "{% import 'os' as os %}",
        "{% macro f() %}{{ f() }}{% endmacro %}",
        "{{ inputs.absent | upper }}",
        "{{ [inputs.absent] }}",
        "{{ [inputs.absent] | trim }}",
    ],
)
def test_a_template_reaches_nothing_but_its_data(source):
    with pytest.raises((ValueError, TemplateError)):
        Template(source).render(INPUTS, {})


@pytest.mark.parametrize(
    "source",
    [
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
        "{{ '%2000000000s' % 'a' }}",
        "{{ ('a' * 40000000) | list | length }}",
        "{{ ('ab ' * 4000000).split() | length }}",
        "{% set a = 'aaaaaaaa' %}" + "{% set a = a ~ a %}" * 40,
        "{% set a = [1] %}" + "{% set a = [a, a] %}" * 40 + "{{ a }}",
        "{% set a = 99999 %}" + "{% set a = a * a %}" * 40,
        "{{ 1" + "+1" * 20_000 + " }}",
        "{{" + "(" * 20_000 + "1" + ")" * 20_000 + "}}",
    ],
    ids=lambda source: source[:50],
)
def test_a_template_that_does_too_much_is_stopped_in_bounded_memory(source):
    tracemalloc.start()
    try:
        with pytest.raises((ValueError, TemplateError)):
            Template(source).render(INPUTS, {})
        assert tracemalloc.get_traced_memory()[1] < 200 * 2**20
    finally:
        tracemalloc.stop()


def test_the_limit_is_above_real_use():
    products = [{"sku": str(i), "name": "A gold cup " * 10} for i in range(10_000)]
    source = "{% for p in inputs.products %}{{ loop.index }}. {{ p.sku }}: {{ p.name | trim }}\n{% endfor %}"
    assert Template(source).render({"products": products}, {}).count("\n") == 10_000
    assert len(Template("{{ inputs.photo }}").render({"photo": "x" * 60_000_000}, {})) == 60_000_000
