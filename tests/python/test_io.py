"""kiln.io."""

import kiln
import numpy as np
import pytest


def test_numpy_reads_what_kiln_writes_and_back(device, tmp_path):
    arrays = {"a": np.arange(6, dtype=np.int32).reshape(2, 3), "größe": np.array(1.5)}
    kiln.io.save(tmp_path / "x.npz", {name: kiln.tensor(array).to(device) for name, array in arrays.items()})
    np.testing.assert_equal(dict(np.load(tmp_path / "x.npz")), arrays)
    np.save(tmp_path / "a.npy", arrays["a"])
    loaded = kiln.io.load_tensor(str(tmp_path / "a.npy"))
    assert (loaded.dtype, loaded.numpy().tolist()) == (kiln.int32, arrays["a"].tolist())


def test_safetensors_keeps_metadata(tmp_path):
    path = tmp_path / "x.safetensors"
    kiln.io.save_tensor(path, kiln.tensor([2.5]), metadata={"unit": "µm"})
    assert {name: x.item() for name, x in kiln.io.load(path).items()} == {"data": 2.5}
    assert kiln.io.load_metadata(path) == {"unit": "µm"}


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(kiln.Error, match=r"absent\.npy"):
        kiln.io.load(tmp_path / "absent.npy")
    with pytest.raises(kiln.Error, match=r"\\xff\.npy"):
        kiln.io.load(tmp_path / "\udcff.npy")  # a name that is not UTF-8
    with pytest.raises(ValueError, match="NUL"):
        kiln.io.save(f"{tmp_path}/x\0.npz", {})
    with pytest.raises(TypeError, match="needs a mapping"):
        kiln.io.save(tmp_path / "x.npz", kiln.ones(1))
    assert list(tmp_path.iterdir()) == []
