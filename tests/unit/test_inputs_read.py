"""Which inputs a template reads, and so which of a catalogue's columns matter."""

import pytest

from fullstop.rules.templates import Template


@pytest.mark.parametrize(
    ("source", "read", "needed", "whole"),
    [
        ('{{ inputs.a.b }} {{ inputs["c d"] | default("") }}', ["a", "c d"], {"a"}, False),
        ('{{ inputs.get("a", inputs.b).upper() }}', ["a", "b"], set(), False),
        ('{% if "a" in inputs %}yes{% endif %}', ["a"], set(), False),
        ("{{ inputs | tojson }}", [], set(), True),
        ("{% for name, value in inputs.items() %}{{ value }}{% endfor %}", [], set(), True),
        ("{{ inputs[inputs.which] }}", ["which"], {"which"}, True),
        ("{{ inputs.get(inputs.which) }}", ["which"], set(), True),
        ("{% set row = inputs %}{{ row.a }}", [], set(), True),
    ],
)
def test_a_template_knows_the_inputs_it_reads(source, read, needed, whole):
    template = Template(source)
    assert (template.inputs, template.needed_inputs, template.reads_all_inputs) == (read, needed, whole)
