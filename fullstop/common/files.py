"""Reading the files users write: rules, settings and catalogues."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from fullstop.common.sizes import check_shape
from fullstop.errors import ConfigError


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None


def read_document(path: Path) -> Any:
    with opened(path) as file:
        text = file.read()
    try:
        return parse(text, path.suffix.lower())
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def parse(text: str, suffix: str) -> Any:
    """Parse YAML, JSON or TOML. A repeated key is an error, since one of the two would be lost."""
    try:
        if suffix == ".json":
            document = json.loads(text, object_pairs_hook=_unique)
        elif suffix == ".toml":
            document = tomllib.loads(text)
        else:
            document = _parse_yaml(text)
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    check_shape(document)
    return document


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f'found duplicate key "{name}"')
        found[name] = value
    return found


def _parse_yaml(text: str) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
    from ruamel.yaml.error import YAMLError

    class Constructor(SafeConstructor):
        """Keeps what the user typed where JSON has no such type: dates, and keys such as 007."""

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            for key, value in node.value:
                if key.id != "scalar":
                    raise ValueError(f"line {key.start_mark.line + 1}: quote a value that starts with {{{{")
                if key.value != "<<":
                    key.tag = "tag:yaml.org,2002:str"
                if value.id == "scalar" and value.value.isdigit() and value.value[:-1].startswith("0"):
                    value.tag = "tag:yaml.org,2002:str"
            return super().construct_mapping(node, deep)

    Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = Constructor
    try:
        return yaml.load(text)
    except DuplicateKeyError as error:
        name = str(error.problem).partition(" with value")[0]
        raise ValueError(f"line {error.problem_mark.line + 1}: {name}") from None
    except YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<unicode string>", ', "at ").split())) from None
