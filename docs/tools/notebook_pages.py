"""A MkDocs hook: a page for each notebook, from its stored outputs."""

import json
import re
from pathlib import Path

from mkdocs.structure.files import File

NOTEBOOKS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))


def blocks(cell):
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        yield source.replace("](../docs/", "](../")
        return
    yield f"```python\n{source}\n```"
    for output in cell["outputs"]:
        data = {kind: "".join(parts) for kind, parts in output.get("data", {}).items()}
        if kind := next((kind for kind in data if kind.startswith("image/")), None):
            yield f"![A figure](data:{kind};base64,{data[kind].strip()})"
        elif "text/html" in data:
            yield data["text/html"]
        else:
            yield f"```text\n{data.get('text/plain') or ''.join(output['text'])}\n```"


def on_config(config):
    [section] = (entry["Notebooks"] for entry in config.nav if "Notebooks" in entry)
    section += [f"notebooks/{path.stem}.md" for path in NOTEBOOKS]


def on_files(files, config):
    for path in NOTEBOOKS:
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        page = "\n\n".join(block for cell in cells for block in blocks(cell))
        files.append(File.generated(config, f"notebooks/{path.stem}.md", content=page))


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((?:\.\./)?([\w/-]+)\.ipynb\)", r"](\1.md)", markdown)
