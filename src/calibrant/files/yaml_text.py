"""YAML 1.2, in which 2e-4 is a number and `no` is a word, within limits."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import BaseConstructor, ConstructorError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from calibrant.errors import InputError, one_line

_MOST_ADDED_BY_ALIASES = 1_000_000


def parse_yaml(text: str | bytes, path: Path, constructor: type[BaseConstructor] = BaseConstructor) -> Any:
    """With the default constructor every value is text."""

    @cache
    def size(node: Node) -> int:
        if isinstance(node, ScalarNode):
            return len(node.value) or 1
        if isinstance(node, MappingNode):
            _refuse_duplicate_keys(node)
        pairs = node.value if isinstance(node, MappingNode) else [node.value]
        return 1 + sum(size(child) for pair in pairs for child in pair)

    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.max_depth = constructor, 50
    try:
        if (root := yaml.compose(text)) is None:
            return None
        if size(root) <= len(text) + _MOST_ADDED_BY_ALIASES:
            return yaml.constructor.construct_document(root)
    except (MaxDepthExceededError, RecursionError) as error:
        raise InputError(f"{path} is nested too deeply, or an alias holds itself; write it flatter") from error
    except Exception as error:  # a tagged value raises whatever its type does
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        if mark is None:
            raise InputError(f"{path} is not YAML text ({one_line(error, 80)}); correct it, in UTF-8") from error
        if constructor is BaseConstructor:
            # The file holds messages, and the parser quotes the words that it stumbles on.
            problem = re.sub(r""" ["'][^"'<]*\w.*""", "", str(problem), flags=re.DOTALL)
        raise InputError(
            f"{path}, line {mark.line + 1}: {one_line(Exception(problem))}; check its brackets, keys and indentation"
        ) from error
    raise InputError(f"the aliases in {path} repeat over {_MOST_ADDED_BY_ALIASES:,} characters; use fewer")


def _refuse_duplicate_keys(mapping: MappingNode) -> None:
    """ruamel.yaml does not look for them in a mapping that has `<<`."""
    seen = set()
    for key in (key for key, _ in mapping.value if isinstance(key, ScalarNode)):
        if key.value in seen:
            raise ConstructorError(problem=f'found duplicate key "{key.value}"', problem_mark=key.start_mark)
        seen.add(key.value)
