"""Sliders for a figure that stays in the notebook when there is no kernel to move them."""

import inspect

import ipywidgets
import matplotlib.pyplot as plt
from IPython.display import display

plt.rcParams.update({"figure.constrained_layout.use": True, "figure.dpi": 80})


def explore(draw, **choices):
    """Show the figure that `draw` returns, with a slider over each list of `choices`.

    A slider starts at the default of the argument that it is named after. `ipywidgets.interact`
    would put the figure inside a widget, where a saved notebook does not show it.
    """
    arguments = inspect.signature(draw).parameters
    sliders = {
        name: ipywidgets.SelectionSlider(
            options=list(values),
            value=arguments[name].default,
            description=name,
            continuous_update=False,
        )
        for name, values in choices.items()
    }

    def figure():
        drawn = draw(**{name: slider.value for name, slider in sliders.items()})
        plt.close(drawn)  # or the notebook would show it a second time
        return drawn

    display(ipywidgets.HBox(list(sliders.values())))
    shown = display(figure(), display_id=True)
    for slider in sliders.values():
        slider.observe(lambda _: shown.update(figure()), "value")
