"""Reading and writing YAML. Only plain values are read, and a mistake is named with its line."""

import math
import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from motley.errors import MotleyError

MAX_BYTES = 2**20
MAX_VALUES = 10**6  # once aliases are written out


def read_mapping(file: Path, noun: str, advice: str) -> dict[str, Any]:
    """Reads a file of `key: value` pairs. Messages call it a `noun`, and give the `advice` if it is no such file."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise MotleyError(f"{file}: over 1 MiB, which is too large for a {noun}")
        values = yaml.load(content, _Loader)
    except FileNotFoundError:
        raise MotleyError(f"{file}: no such {noun}; {advice}") from None
    except OSError as error:
        raise MotleyError(f"{file}: cannot read the {noun}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise MotleyError(f"{file}{place}: invalid YAML: {error.problem}{_no_break_space_hint(content)}") from None
    except yaml.reader.ReaderError as error:
        raise MotleyError(f"{file}, byte {error.position}: {error.reason}; save the {noun} as UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise MotleyError(f"{file}: invalid YAML: {error}") from None
    if not isinstance(values, dict):
        raise MotleyError(f"{file}: a {noun} is `key: value` pairs; {advice}")
    return values


def read_value(text: str) -> Any:
    """Reads an override's value. What is no YAML, such as a glob that starts with *, stays text."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):
        return text


def _no_break_space_hint(content: bytes) -> str:
    """Text that was copied from a web page often has such spaces, which look like plain ones."""
    for number, line in enumerate(content.decode(errors="replace").splitlines(), 1):
        if re.match(r"[^:#]*:?\xa0", line):
            return f"; line {number} has a no-break space where a plain one belongs"
    return ""


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last, and aliases that expand without bound."""

    def construct_document(self, node: yaml.Node) -> Any:
        _expanded_size(node, {})
        return super().construct_document(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"the key {key.value} is repeated", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _expanded_size(node: yaml.Node, sizes: dict[yaml.Node, float]) -> float:
    """How many values a node holds once its aliases are written out. `sizes` remembers the nodes seen so far."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in sizes:
        sizes[node] = math.inf  # for an alias that stands inside its own anchor
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes[node] = 1 + sum(_expanded_size(child, sizes) for child in children)
    if sizes[node] > MAX_VALUES:
        problem = f"its aliases expand to more than {MAX_VALUES:,} values"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    return sizes[node]
