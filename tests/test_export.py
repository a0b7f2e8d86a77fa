import subprocess
import sys

import jax
import numpy as np

import jaxfit as jf

RELOAD = """
import sys, jax, numpy as np, jaxfit as jf
fit = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
angles = np.arange(8, dtype=np.float32)
circle = fit.call(3 * np.c_[np.cos(angles), np.sin(angles)]).check().value
print(round(float(circle.radius), 3))
"""


def test_a_serialised_fit_runs_in_another_process(tmp_path):
    export = jax.export.export(jax.jit(jf.geometry.Circle().fit), platforms=["cpu", "cuda", "tpu"])
    path = tmp_path / "circle.jax"
    path.write_bytes(export(jax.ShapeDtypeStruct((8, 2), np.float32)).serialize())
    assert subprocess.check_output([sys.executable, "-c", RELOAD, path], text=True) == "3.0\n"
