"""Runs the doctests of every module, and the Python examples in the documentation."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Its example needs a server, so the API's tests run it.
API_PAGE = ROOT / "docs/api.md"

DOCTEST_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for package in ("classifier", "finbins_web", "workers")
    for path in sorted((ROOT / package).rglob("*.py"))
    if ">>> " in path.read_text()
]
EXAMPLE_PAGES = [
    str(path.relative_to(ROOT))
    for path in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    if path != API_PAGE and PYTHON_BLOCK.search(path.read_text())
]


@pytest.mark.parametrize("module_name", DOCTEST_MODULES)
def test_doctests_pass(module_name):
    results = doctest.testmod(import_module(module_name), verbose=False)
    assert results.failed == 0 < results.attempted


@pytest.mark.parametrize("page", EXAMPLE_PAGES)
def test_documentation_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks share a namespace. One in doctest format must print what it shows."""
    text, namespace = (ROOT / page).read_text(), {}
    monkeypatch.chdir(tmp_path)
    for block in PYTHON_BLOCK.finditer(text):
        line_offset = text.count("\n", 0, block.start(1))
        if block[1].startswith(">>>"):
            example = doctest.DocTestParser().get_doctest(block[1], {}, page, page, line_offset)
            example.globs = namespace
            assert doctest.DocTestRunner(verbose=False).run(example, clear_globs=False).failed == 0
        else:
            exec(compile("\n" * line_offset + block[1], ROOT / page, "exec"), namespace)
