"""A MkDocs hook: a page of the API reference for each public module, listing its `__all__`."""

import inspect

from mkdocs.structure.files import File

import jaxfit


def modules():
    """By the name that users type."""
    members = {f"jf.{name}": getattr(jaxfit, name) for name in jaxfit.__all__}
    return {"jf": jaxfit, **{k: v for k, v in members.items() if inspect.ismodule(v)}}


def page(title, module):
    lines = [
        f"# {title}",
        f"::: {module.__name__}\n    options: {{members: false, show_root_heading: false}}",
    ]
    members = [(name, getattr(module, name)) for name in module.__all__]
    for name, member in sorted(members, key=lambda pair: inspect.isclass(pair[1])):
        if not inspect.ismodule(member):
            # By where it is defined, since in the source `linear.lasso` is also a file.
            options = f"{{heading: {title}.{name}, toc_label: {name}}}"
            lines.append(f"::: {member.__module__}.{member.__name__}\n    options: {options}")
    return "\n\n".join(lines)


def on_config(config):
    [section] = (entry["API reference"] for entry in config.nav if "API reference" in entry)
    section += [{title: f"reference/{title}.md"} for title in modules()]


def on_files(files, config):
    for title, module in modules().items():
        files.append(File.generated(config, f"reference/{title}.md", content=page(title, module)))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "reference.md":
        return markdown
    rows = (
        f"| [`{title}`](reference/{title}.md) | {module.__doc__.splitlines()[0]} |"
        for title, module in modules().items()
    )
    return "\n".join([markdown, "", "| Module | Holds |", "|---|---|", *rows])
