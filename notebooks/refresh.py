"""Run notebooks, and store their outputs small: `python notebooks/refresh.py [NOTEBOOK ...]`."""

import base64
import io
import os
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from PIL import Image, ImageChops, ImageStat

FOLDER = Path(__file__).resolve().parent
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"
# With 256 colours, a photograph passes one of these (bytes, mean levels). JPEG suits it better.
LARGEST_PNG, LARGEST_ERROR = 24_000, 1.5


def execute(notebook):
    """Run every cell in a kernel of this interpreter, which opens no network port."""
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, timeout=600, record_timing=False)
        client.km = AsyncKernelManager(
            # With no folders to search, the only kernel is the running Python's own.
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            **({"transport": "ipc", "ip": f"{folder}/kernel"} if os.name == "posix" else {}),
        )
        return client.execute(cwd=str(FOLDER), env={**os.environ, "IPYTHONDIR": folder})


def shrink(png):
    """The type and data of a smaller copy of a picture."""
    picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    as_png, as_jpeg = io.BytesIO(), io.BytesIO()
    paletted = picture.quantize(256, Image.Quantize.MAXCOVERAGE)
    paletted.save(as_png, "png", optimize=True)
    picture.save(as_jpeg, "jpeg", quality=80, optimize=True)
    error = max(ImageStat.Stat(ImageChops.difference(picture, paletted.convert("RGB"))).mean)
    is_chart = as_png.tell() <= LARGEST_PNG and error <= LARGEST_ERROR
    kind, best = ("png", as_png) if is_chart else ("jpeg", as_jpeg)
    return {f"image/{kind}": base64.b64encode(best.getvalue()).decode()}


def tidy(notebook):
    """Drop what needs a kernel, or tells of the machine."""
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        cell.metadata = {}
        if cell.cell_type == "code":
            for output in cell.outputs:
                if "image/png" in output.get("data", {}):
                    output.data = {**shrink(output.data["image/png"]), "text/plain": "<Figure>"}
                    output.metadata = {}
            cell.outputs = [out for out in cell.outputs if WIDGET not in out.get("data", {})]
    return notebook


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        print(path)
        nbformat.write(tidy(execute(nbformat.read(path, 4))), path)
