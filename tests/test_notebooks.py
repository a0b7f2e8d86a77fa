"""The notebooks run, their sliders and drawing work, and what is stored in them is tidy."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))
each = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# Cells that are added to a notebook. This one moves each slider as soon as it is made, since later
# cells reuse names.
MOVE_SLIDERS = """
import sliders

def explore_and_move(draw, explore=sliders.explore, **choices):
    shown, figures = [], []
    def counted(**values):
        figures.append(draw(**values))
        return figures[-1]
    counted.__wrapped__ = draw
    sliders.display = lambda item, **options: shown.append(item) or display(item, **options)
    explore(counted, **choices)
    for slider in shown[0].children:
        slider.index = 0 if slider.index else len(slider.options) - 1
    assert len(figures) == 1 + len(choices)

sliders.explore = explore_and_move
"""
MOUSE = """
from matplotlib.backend_bases import MouseEvent

def mouse(ax, points, button=1):
    names = ["button_press", *["motion_notify"] * (len(points) - 2), "button_release"]
    for name, point in zip(names, points):
        event = MouseEvent(f"{name}_event", figure.canvas, *ax.transData.transform(point), button)
        figure.canvas.callbacks.process(event.name, event)

figure.canvas.callbacks.exception_handler = None
figure.canvas.draw()
"""
DRAW = """
def is_green(picture, x, y):
    red, green, blue = picture.get_array()[y, x]
    return green > max(red, blue) + 0.1

picker.value, line, before = "#00c000", [(268, 60), (268, 100), (268, 100)], mask.copy()
mouse(answer, line)
assert (mask == before).all() and not is_green(answered, 272, 80)
mouse(sketch, line)
assert is_green(sketched, 268, 80) and is_green(answered, 272, 80) and not mask[80, 272]
assert not is_green(answered, 30, 50)
mouse(sketch, line, button=3)
assert (mask == before).all() and not is_green(answered, 272, 80)
clear.click()
assert not mask.any() and np.ptp(answered.get_array(), axis=-1).max() == 0
"""
CLICK = """
for point in [(103, 95), (103, 95), (140, 100)]:  # a double click counts once
    mouse(picture, [point, point])
np.testing.assert_allclose(picture.lines[-1].get_xydata()[[0, -1]], [(103, 95), (140, 100)], atol=1)
strength.value = 10
assert not np.any(costs.lines[0].get_ydata())
"""
BY_MOUSE = {"07-colorization": DRAW, "15-boundary-tracing": CLICK}


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


@each
@pytest.mark.slow
def test_runs(path):
    import nbformat

    from notebooks.refresh import execute

    notebook = nbformat.read(path, 4)
    if path.stem in BY_MOUSE:
        notebook.cells.append(nbformat.v4.new_code_cell(MOUSE + BY_MOUSE[path.stem]))
    else:
        notebook.cells.insert(0, nbformat.v4.new_code_cell(MOVE_SLIDERS))
    printed = outputs(execute(notebook))
    assert any("image/png" in output.get("data", {}) for output in printed)
    assert not [out.text for out in printed if "Warning" in out.get("text", "")]


@each
def test_is_stored_small_and_shows_without_a_kernel(path):
    text = path.read_text(encoding="utf-8")
    notebook = json.loads(text)
    assert len(text) < 200_000
    assert all(cell["execution_count"] for cell in notebook["cells"] if cell["cell_type"] == "code")
    assert any(
        kind.startswith("image/") for out in outputs(notebook) for kind in out.get("data", {})
    )
    assert not re.search(r'vnd\.jupyter\.widget|"stderr"|"traceback"|site-packages', text)
    links = re.findall(r"\]\(([\w./-]+\.(?:md|ipynb))", text)
    assert [link for link in links if not (path.parent / link).exists()] == []
    assert f"notebooks/{path.name}" in (path.parents[1] / "docs/index.md").read_text(
        encoding="utf-8"
    )
