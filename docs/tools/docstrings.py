"""A Griffe extension that turns this project's docstrings into Markdown.

They differ from Google's style in two ways: examples have no heading, and one entry may describe
several arguments.
"""

import re

import griffe


def as_markdown(docstring):
    return "\n\n".join(map(_paragraph, docstring.split("\n\n")))


def _paragraph(text):
    if text.startswith(">>>"):
        return f"```pycon\n{text}\n```"
    heading, _, body = text.partition(":\n")
    if heading in ("Args", "Attributes"):
        entries = re.findall(r"^    (\S[^:]*): (.*(?:\n {5,}.*)*)", body, re.MULTILINE)
        items = (f"- `{names}`: {_prose(meaning)}" for names, meaning in entries)
        return "\n".join([f"**{heading}**", "", *items])
    if heading in ("Returns", "Yields", "Raises"):
        return f"**{heading}** {_prose(body)}"
    return text


def _prose(text):
    return " ".join(text.split())


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = as_markdown(obj.docstring.value)
