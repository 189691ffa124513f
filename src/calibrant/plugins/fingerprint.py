"""A hash of the code that one name depends on, so that an edit changes the fingerprints of only what it can affect.

A module is a list of top-level statements. A name depends on those that bind or change it, and on the names that they
mention, in neighbouring modules too. A statement that may change anything, such as a bare call or a loop, counts for
every name. Comments, docstrings, layout and the block under `if __name__ == "__main__"` count for none.
"""

import ast
import symtable
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from calibrant.hashing import key_of
from calibrant.plugins.sources import Module, Sources

# A module's name and then attributes, as in ("helpers", "Scale", "factor").
Dotted = tuple[str, ...]

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BINDINGS = (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.AugAssign)
# With these, code can reach a name that it does not mention.
_REFLECTION = {"globals", "eval", "exec"}
# `from .a import a` would make a dotted name grow for ever.
_MOST_PARTS = 12


@dataclass(frozen=True, eq=False)
class _Statement:
    text: str
    binds: set[str]
    # The names whose items or attributes it sets, and those of its decorators.
    changes: set[str]
    decorators: set[str]
    uses: set[Dotted]
    # Each name that it imports, with what that stands for. The name of `from a import *` is "*".
    imports: list[tuple[str, Dotted]]
    only_binds: bool


@lru_cache(maxsize=256)
def fingerprint(sources: Sources, name: str, *salt: str) -> str:
    """Of `name` in the first of `sources`."""
    modules = {_dotted(module.name): _statements(module) for module in sources}
    reached = {each for statements in modules.values() for each in _affecting_all(statements, set(modules))}
    pending, seen = [_dotted(f"{sources[0].name}.{name}"), *(use for each in reached for use in each.uses)], set()
    while pending:
        if (wanted := pending.pop()[:_MOST_PARTS]) in seen:
            continue
        seen.add(wanted)
        for module, statements in modules.items():
            # Whoever has a whole package has its modules.
            if wanted[: len(module)] == module or module[: len(wanted)] == wanted:
                for statement, further in _behind(wanted[len(module) :], statements):
                    reached.add(statement)
                    pending += further
    texts = {".".join(module): [each.text for each in found if each in reached] for module, found in modules.items()}
    return key_of(name, salt, {module: found for module, found in texts.items() if found})


def _behind(path: Dotted, statements: list[_Statement]) -> Iterator[tuple[_Statement, list[Dotted]]]:
    """The statements that determine `path` in their module, or all if it is empty, each with what it leads to."""
    for statement in statements:
        starred = [(*target, *path) for name, target in statement.imports if name == "*"]
        if starred or not path or path[0] in statement.binds | statement.changes:
            imported = [(*target, *path[1:]) for name, target in statement.imports if path[:1] in ((), (name,))]
            yield statement, [*statement.uses, *starred, *imported]


def _affecting_all(statements: list[_Statement], modules: set[Dotted]) -> Iterator[_Statement]:
    imported = {name: target for each in statements for name, target in each.imports if name in each.binds}
    foreign = {name for name, target in imported.items() if target[:1] not in modules}
    own = {name for each in statements for name in each.binds} - foreign
    for statement in statements:
        # The user's own decorator may put the definition into a table that other code reads.
        if not statement.only_binds or statement.changes & imported.keys() or statement.decorators & own:
            yield statement


@lru_cache(maxsize=256)
def _statements(module: Module) -> list[_Statement]:
    tree = module.parse()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body[:1] = [] if node.body[1:] or node is tree else [ast.Pass()]
    nodes: list[ast.stmt] = []
    for node in tree.body:
        if isinstance(node, ast.Import):
            nodes += [ast.Import([alias]) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            nodes += [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            nodes += node.orelse
        else:
            nodes.append(node)
    return [_statement(node, module) for node in nodes]


def _statement(node: ast.stmt, module: Module) -> _Statement:
    text, here = ast.unparse(node), _dotted(module.name)
    scope, imports, chains = (
        symtable.symtable(text, module.path, "exec"),
        list(_imports(node, module)),
        [*_chains(node)],
    )
    binds = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    binds |= {name for each in ast.walk(node) if isinstance(each, ast.Global) for name in each.names}
    mentioned = set(_globals(scope))
    uses = {(*here, *chain) for chain in chains if chain[0] in mentioned}
    uses |= {(*target, *chain[1:]) for name, target in imports for chain in chains if chain[0] == name}
    uses |= {here} if mentioned & _REFLECTION else set()
    assigned = [] if isinstance(node, _DEFINITIONS) else ast.walk(node)
    targets = [n for n in assigned if isinstance(n, ast.Attribute | ast.Subscript) and isinstance(n.ctx, ast.Store)]
    decorators = _first_names(node.decorator_list if isinstance(node, _DEFINITIONS) else [])
    return _Statement(text, binds, _first_names(targets), decorators, uses, imports, isinstance(node, _BINDINGS))


def _globals(scope: symtable.SymbolTable) -> Iterator[str]:
    """The names that may be looked up in the module. Only in a function is a local name never one of those."""
    is_function = isinstance(scope, symtable.Function)
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() or not is_function)
    for inner in scope.get_children():
        yield from _globals(inner)


def _imports(statement: ast.stmt, module: Module) -> Iterator[tuple[str, Dotted]]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            for alias in node.names:
                target = _dotted(alias.name)
                yield (alias.asname, target) if alias.asname else (target[0], target[:1])
        elif isinstance(node, ast.ImportFrom):
            package = _dotted(module.absolute(node.module, node.level))
            yield from ((a.asname or a.name, package if a.name == "*" else (*package, a.name)) for a in node.names)


def _chains(node: ast.AST) -> Iterator[Dotted]:
    """Each name in the code with the attributes that follow it, from left to right."""
    attributes: Dotted = ()
    while isinstance(node, ast.Attribute):
        attributes, node = (node.attr, *attributes), node.value
    if isinstance(node, ast.Name):
        yield node.id, *attributes
    for child in ast.iter_child_nodes(node):
        yield from _chains(child)


def _first_names(expressions: Sequence[ast.expr]) -> set[str]:
    return {chain[0] for each in expressions if (chain := next(_chains(each), None))}


def _dotted(name: str) -> Dotted:
    return tuple(filter(None, name.split(".")))
