"""The stored format.

model_v1.npz was trained on `scenes.leaves(0, 24, (32, 32), colour=True)`. It stands for the files
that users hold: never write it again, and add another when the version changes.
"""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfit as jf
from tests.appearance import scenes, small
from tests.appearance.test_training import assert_same_model

FIXTURE = Path(__file__).with_name("model_v1.npz")
load = jf.appearance.load


def rewritten(folder, **changes):
    with np.load(FIXTURE) as file:
        arrays = {
            name: value for name, value in (dict(file) | changes).items() if value is not None
        }
    np.savez(folder / "changed.npz", **arrays)
    return folder / "changed.npz"


def test_a_version_1_file_still_finds_its_leaves():
    model = load(FIXTURE)
    images, truth = scenes.leaves(1, 4, (32, 32), colour=True)
    boxes = np.c_[truth.min(1), truth.max(1) + 1]
    for image, box, points in zip(images, boxes, truth, strict=True):
        fit = jf.appearance.search(model, image, box).check()
        assert scenes.error(fit.value, points) < 0.025


def test_a_model_comes_back_exactly(tmp_path):
    small.model().save(tmp_path / "leaf.model")
    assert_same_model(load(str(tmp_path / "leaf.model")), small.model(), 0)
    assert os.listdir(tmp_path) == ["leaf.model"]
    with np.load(tmp_path / "leaf.model", allow_pickle=False) as file:
        assert dict(file)["version"] == 1


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    path.write_bytes(FIXTURE.read_bytes())

    def disk_fills(file, **_):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    with pytest.raises(ValueError, match="not saved"):
        jax.tree.map(lambda x: np.stack([x, x]), small.model()).save(path)
    monkeypatch.setattr(np, "savez", disk_fills)
    with pytest.raises(OSError, match=r"No space.*model\.npz"):
        small.model().save(path)
    assert path.read_bytes() == FIXTURE.read_bytes()
    assert os.listdir(tmp_path) == ["model.npz"]


def test_saving_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / "model.npz", tmp_path / "latest.npz"
    path.touch(0o600)
    link.symlink_to(path)
    small.model().save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert load(path).features == "gradient"
    with pytest.raises(ValueError, match="regular file"):
        small.model().save(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "version 2.*upgrade jaxfit"),
        ({"version": None}, "damaged.*version"),
        ({"format": None}, "not a jaxfit appearance model"),
        ({"features": "sift"}, "damaged.*features"),
        ({"levels": 10**9}, "damaged.*missing"),
        ({"threshold": np.nan}, "damaged.*threshold"),
        ({"triangles": [[0, 1, 99]]}, "damaged.*triangles"),
        ({"level0_update": np.zeros((2, 2))}, "damaged.*level0_update"),
        ({"errors": np.array([{}])}, "damaged.*pickle"),
    ],
)
def test_other_contents_are_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load(rewritten(tmp_path, **changes))


def test_a_cut_or_changed_file_is_refused_or_unharmed(tmp_path):
    whole, path, rng = FIXTURE.read_bytes(), tmp_path / "model.npz", np.random.default_rng(0)
    for length in (0, 3, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="damaged"):
            load(path)
    expected, refused = load(FIXTURE), 0
    for place in rng.integers(len(whole), size=60):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])
        try:
            assert_same_model(load(path), expected, 0)  # such as a changed date
        except ValueError:
            refused += 1
    assert refused > 45
