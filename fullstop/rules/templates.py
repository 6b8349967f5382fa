"""A step's templates: compiled once, rendered in the sandbox, and asked what they need."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import jinja2
from jinja2 import nodes

from fullstop.common import clock, jsontext, sizes
from fullstop.errors import TemplateError
from fullstop.rules import sandbox
from fullstop.rules.rendered import Rendered

# A run's `today` and `history`.
Context = Mapping[str, Any] | None


def check_code_size(sources: Iterable[str]) -> None:
    size = 0
    for source in sources:
        with suppress(jinja2.TemplateSyntaxError):  # Compiling it will name the field.
            for _, kind, text in sandbox.environment.lex(source):
                if kind not in ("data", "comment") and (size := size + len(text)) > sizes.TEMPLATE_CODE:
                    raise ValueError(
                        f"the templates hold over {sizes.TEMPLATE_CODE:,} characters inside their tags"
                    )


def literal_text(source: str) -> Iterator[str]:
    """The text of a template that lies outside its tags and `raw` blocks."""
    previous = ""
    for _, kind, text in sandbox.environment.lex(source):
        if kind == "data" and previous != "raw_begin":
            yield text
        previous = kind


class Template:
    def __init__(self, source: str) -> None:
        """Raises ValueError for a template that could never render."""
        self._source = Rendered.of([source], len(source))
        self._constant = 0
        self._compiled: jinja2.Template | None = None
        self.steps: set[str] = set()
        self.inputs: list[str] = []
        self.needed_inputs: set[str] = set()
        # True if it takes `inputs` as a whole, or by a name that is known only when it is rendered.
        self.reads_all_inputs = False
        self.uses_steps = self.uses_today = self.uses_history = False
        if not any(opener in source for opener in ("{{", "{%", "{#")):
            return
        try:
            tree = sandbox.environment.parse(source)
            self._inspect(tree)
            self._compiled = sandbox.environment.from_string(sandbox.metered(tree))
            # Jinja copies these for each rendering, and a plain dict copies ten times as fast.
            self._compiled.globals = dict(self._compiled.globals)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError, MemoryError):
            raise ValueError("the template is nested too deeply") from None

    def _inspect(self, tree: nodes.Template) -> None:
        names = list(tree.find_all(nodes.Name))
        own = {name.name for name in names if name.ctx != "load"}
        known = {"inputs", "steps", "today", "history", "range", "loop"} | own
        given = {name.name for name in names} - own
        self.uses_today, self.uses_history = "today" in given, "history" in given
        for name in names:
            if name.name not in known:
                raise ValueError(
                    f"{name.name!r} is not defined; write inputs.{name.name} or steps.{name.name}"
                )
        match tree.body:
            case [nodes.Output(nodes=[nodes.TemplateData(data=opening), *_]), *_]:
                self._constant = len(opening)
        self.uses_steps = any(name.name == "steps" for name in names)
        self.steps = set(_fields(tree, "steps"))
        read = list(_inputs_read(tree))
        self.inputs = [name for name in read if name is not None]
        self.reads_all_inputs = None in read
        self.needed_inputs = set(_fields(tree, "inputs")) - set(_optional_inputs(tree))

    def render(self, inputs: Mapping[str, Any], steps: Mapping[str, Any], context: Context = None) -> str:
        """Without a run's context, as for an estimate, today is UTC's and there is no history."""
        if self._compiled is None:
            return self._source
        sandbox.start_meter()
        try:
            names: dict[str, Any] = {
                "inputs": sandbox.Named("inputs", inputs),
                "steps": sandbox.Named("steps", steps),
            }
            if self.uses_today or self.uses_history:
                names |= {"today": clock.day_of(clock.now()), "history": [], **(context or {})}
            pieces = list(self._compiled.generate(names))
        except Exception as error:
            # Whatever an expression raises on this data is the template's fault, not the service's.
            raise TemplateError(str(error)[:300] or type(error).__name__) from None
        return Rendered.of([*map(jsontext.whole_characters, pieces)], self._constant)


def _fields(node: nodes.Node, root: str) -> Iterator[str]:
    """The names in every `root.name` and `root["name"]` under a node."""
    match node:
        case nodes.Call(node=nodes.Getattr(node=nodes.Name())):
            return  # A method, as in inputs.get("name").
        case nodes.Getattr(node=nodes.Name(name=name), attr=field) if name == root:
            yield field
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value=str(field))) if name == root:
            yield field
    for child in node.iter_child_nodes():
        yield from _fields(child, root)


def _inputs_read(node: nodes.Node) -> Iterator[str | None]:
    """The name of every input that is read under a node, and None wherever any of them may be."""
    children: Iterable[nodes.Node] = ()
    match node:
        case nodes.Call(
            node=nodes.Getattr(node=nodes.Name(name="inputs"), attr="get"),
            args=[nodes.Const(value=str(name)), *children],
        ):
            yield name
        case nodes.Call(node=nodes.Getattr(node=nodes.Name(name="inputs"))) | nodes.Name(name="inputs"):
            yield None
            children = getattr(node, "args", ())
        case (
            nodes.Getattr(node=nodes.Name(name="inputs"), attr=name)
            | nodes.Getitem(node=nodes.Name(name="inputs"), arg=nodes.Const(value=str(name)))
            | nodes.Compare(
                expr=nodes.Const(value=str(name)),
                ops=[nodes.Operand(op="in" | "notin", expr=nodes.Name(name="inputs"))],
            )
        ):
            yield name
        case _:
            children = node.iter_child_nodes()
    for child in children:
        yield from _inputs_read(child)


def _optional_inputs(tree: nodes.Template) -> Iterator[str]:
    """Inputs that have a default, are tested for, or are used only when a test of the inputs passes."""
    for node in tree.find_all((nodes.Filter, nodes.Test, nodes.Or, nodes.If, nodes.CondExpr)):
        match node:
            case nodes.If() | nodes.CondExpr():
                if any(name.name == "inputs" for name in node.test.find_all(nodes.Name)):
                    yield from _fields(node, "inputs")
            case nodes.Filter(name="default" | "d") | nodes.Test() | nodes.Or():
                yield from _fields(node, "inputs")
