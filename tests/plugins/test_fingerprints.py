"""Which edits change a part's fingerprint. Each case also runs the part, so that a missed edit shows as such."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrant.catalogue import METRICS

HEAD = "def f(probabilities, labels):\n"
# The code of `f`, with {} where a number is edited.
REACHED = {
    "its body": {"mine": HEAD + " return {}"},
    "a default": {"mine": "def f(probabilities, labels, n={}): return n"},
    "a helper's constant": {"mine": "N = {}\ndef g(): return N\n" + HEAD + " return g()"},
    "a base class": {"mine": "class A:\n n = {}\nclass B(A): pass\n" + HEAD + " return B.n"},
    "a global under a class's own name": {"mine": "n = {}\nclass A:\n n = n\n" + HEAD + " return A.n"},
    "an item": {"mine": "T = dict()\nT['n'] = {}\n" + HEAD + " return T['n']"},
    "an attribute": {"mine": HEAD + " return f.n\nf.n = {}"},
    "a bare call": {"mine": "T = []\nT.append({})\n" + HEAD + " return T[0]"},
    "an augmented name": {"mine": "N = 0\nN += {}\n" + HEAD + " return N"},
    "a loop": {"mine": "for N in [{}]: pass\n" + HEAD + " return N"},
    "a global statement": {"mine": "def g():\n global N\n N = {}\n_ = g()\n" + HEAD + " return N"},
    "a table of decorated": {
        "mine": "T = []\ndef add(g): T.append(g)\n@add\ndef g(): return {}\n" + HEAD + " return T[0]()"
    },
    "reflection": {"mine": "N = {}\n" + HEAD + " return globals()['N']"},
    "a neighbour": {"mine": "import near\n" + HEAD + " return near.N", "near": "N = {}"},
    "a renamed import": {"mine": "from near import N as M\n" + HEAD + " return M", "near": "N = {}"},
    "a star": {"mine": "from near import *\n" + HEAD + " return N", "near": "N = {}"},
    "a late import": {"mine": HEAD + " import near as n\n return n.N", "near": "N = {}"},
    "a relative import": {"mine": "from . import near\n" + HEAD + " return near.N", "near": "N = {}"},
    "a whole module": {"mine": "import near\n" + HEAD + " return getattr(near, 'N')", "near": "N = {}"},
    "a patched module": {"mine": "import near\nnear.N = {}\n" + HEAD + " return near.g()", "near": "def g(): return N"},
    "a guarded import": {
        "mine": "try: import near\nexcept OSError: pass\n" + HEAD + " return near.N",
        "near": "N = {}",
    },
    "a circle": {
        "mine": "import a\n" + HEAD + " return a.g()",
        "a": "import b\ndef g(): return b.N",
        "b": "import a\nN = {}",
    },
    "a package": {
        "mine": "from kit import g\n" + HEAD + " return g()",
        "kit/__init__": "from .g import g",
        "kit/g": "from . import deep\ndef g(): return deep.N",
        "kit/deep": "N = {}",
    },
    "a bare folder": {"mine": "import kit.deep\n" + HEAD + " return kit.deep.N", "kit/deep": "N = {}"},
}
UNREACHED = {
    "a comment": {"mine": HEAD + " return 0  # {}"},
    "docstrings": {"mine": "'{}'\n" + HEAD + " '{}'\n return 0"},
    "a namesake of a local": {"mine": "n = {}\n" + HEAD + " n = 0\n return n"},
    "another's attribute": {"mine": "def g(): pass\ng.n = {}\n" + HEAD + " return 0"},
    "a library's decorator": {"mine": "import functools\n@functools.cache\ndef g(): return {}\n" + HEAD + " return 0"},
    "another import": {"mine": "from math import pi, e as e{}\n" + HEAD + " return pi"},
    "the script's own block": {"mine": HEAD + " return 0\nif __name__ == '__main__':\n print({})"},
    "a neighbour's other name": {"mine": "import near\n" + HEAD + " return near.N", "near": "N = 0\nM = {}"},
}


def written(folder, files, number):
    """The identity of `f`, and what it returns."""
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(text.replace("{}", str(number)))
    pinned = METRICS.pin("mine.py:f", folder)
    return METRICS.identity(pinned), METRICS.get(pinned)(None, None)


@pytest.mark.parametrize("case", REACHED)
def test_an_edit_that_a_part_depends_on_changes_its_fingerprint(case, tmp_path):
    (first, one), (second, two) = (written(tmp_path, REACHED[case], number) for number in (1, 2))
    assert first != second and (one, two) == (1, 2)


@pytest.mark.parametrize("case", UNREACHED)
def test_any_other_edit_leaves_it(case, tmp_path):
    assert written(tmp_path, UNREACHED[case], 1) == written(tmp_path, UNREACHED[case], 2)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.booleans(), st.sets(st.integers(0, 5))), min_size=6, max_size=6), st.integers(0, 5))
def test_the_fingerprint_changes_exactly_when_the_result_does(tmp_path_factory, functions, edited):
    """Functions in two neighbours that sum a constant and some of the earlier functions."""
    homes = ["left" if is_left else "right" for is_left, _ in functions]
    files = {"mine": f"import left, right\n{HEAD} return {homes[-1]}.g5()"}
    files |= dict.fromkeys(("left", "right"), "import left, right\n")
    for at, (_, called) in enumerate(functions):
        terms = ["{}" if at == edited else "0", *(f"{homes[n]}.g{n}()" for n in sorted(called) if n < at)]
        files[homes[at]] += f"def g{at}(): return {' + '.join(terms)}\n"
    folder = tmp_path_factory.mktemp("code")
    (first, one), (second, two) = (written(folder, files, number) for number in (1, 2))
    assert (first == second) == (one == two)
