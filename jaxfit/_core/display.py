"""Format the fields of a result as plain text, or as an HTML table for a notebook."""

import html
from typing import Any

import jax
import numpy as np

from jaxfit._core.pytree import PyTree

# Leaves of a field beyond this count, as in a neural network, get no table row.
_MAX_DISPLAYED_LEAVES = 20


def format_text(heading: str, fields: dict[str, PyTree]) -> str:
    """Return `heading`, then one line per field."""
    return "\n".join(
        [heading, *(f"  {name}: {_summarize_tree(tree)}" for name, tree in fields.items())]
    )


def format_html(heading: str, fields: dict[str, PyTree]) -> str:
    """Return a table with one row per leaf. Each leaf of `value` shows its standard error."""
    leaves = {name: _format_leaves(tree) for name, tree in fields.items()}
    if leaves.get("stderr") and leaves["stderr"].keys() == leaves.get("value", {}).keys():
        standard_errors = leaves.pop("stderr")
        leaves["value"] = {
            key: f"{text} ± {standard_errors[key]}" for key, text in leaves["value"].items()
        }
    rows = []
    for name, parts in leaves.items():
        rows += [(name + key, text) for key, text in parts.items()][:_MAX_DISPLAYED_LEAVES]
        if len(parts) > _MAX_DISPLAYED_LEAVES:
            rows.append((name, f"and {len(parts) - _MAX_DISPLAYED_LEAVES} more"))
    body = "".join(
        f"<tr>{_format_cell('td', name)}{_format_cell('td', text)}</tr>" for name, text in rows
    )
    head = _format_cell("th", heading, ' colspan="2"')
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _format_cell(tag: str, text: str, attributes: str = "") -> str:
    # Keys are user input. Escaping stops them being parsed as HTML, and <code> as TeX.
    return f'<{tag}{attributes} style="text-align:left"><code>{html.escape(text)}</code></{tag}>'


def _format_leaves(tree: PyTree) -> dict[str, str]:
    leaves_with_path = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): _summarize_tree(leaf) for path, leaf in leaves_with_path}


def is_readable(array: Any) -> bool:
    """Whether this process can read `array`: it is neither a tracer nor on another host."""
    if isinstance(array, jax.core.Tracer):
        return False
    if isinstance(array, jax.Array):
        return array.is_fully_addressable or array.is_fully_replicated
    return hasattr(array, "__array__") or isinstance(array, (int, float))


class _UnquotedString(str):
    def __repr__(self) -> str:
        return str(self)


def _summarize_tree(tree: PyTree) -> str:
    def format_leaf(leaf: Any) -> _UnquotedString:
        if not is_readable(leaf) or np.size(leaf) > 9 or np.asarray(leaf).dtype == object:
            return _UnquotedString(f"{leaf.dtype}{list(leaf.shape)}")
        return _UnquotedString(" ".join(np.array2string(np.asarray(leaf), precision=6).split()))

    return repr(jax.tree.map(format_leaf, tree))
