"""The API reference keeps every word of the docstrings."""

import ast
import re
from pathlib import Path

import pytest

SOURCES = sorted(Path(__file__).parent.parent.glob("jaxfit/**/*.py"))


@pytest.mark.slow
def test_docstrings_lose_no_word_as_markdown():
    pytest.importorskip("griffe", reason="needs the `docs` extra")
    from docs.tools.docstrings import as_markdown

    for source in SOURCES:
        for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
            if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
                docstring = ast.get_docstring(node) or ""
                markdown = as_markdown(docstring)
                words = re.findall(r"\w+", markdown.replace("```pycon", ""))
                assert words == re.findall(r"\w+", docstring), source
                assert ">>>" not in re.sub(r"```.*?```", "", markdown, flags=re.DOTALL), source
