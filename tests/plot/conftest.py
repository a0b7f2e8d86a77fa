import matplotlib.pyplot as plt
import pytest
from matplotlib.figure import Figure


@pytest.fixture
def ax():
    """An Axes that must still render when the test is done."""
    figure = Figure(figsize=(2, 2), dpi=30)
    yield figure.subplots()
    figure.draw_without_rendering()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")
