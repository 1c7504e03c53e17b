"""kiln.io."""

import inspect
import json
import os
import re
import zipfile
from pathlib import Path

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


def test_zip64_of_many_members_both_ways(tmp_path):
    count = 2**16 + 1
    np.savez(tmp_path / "numpy.npz", **{str(i): np.int32(i) for i in range(count)})
    arrays = kiln.io.load(tmp_path / "numpy.npz")
    assert {name: x.item() for name, x in arrays.items()} == {str(i): i for i in range(count)}
    kiln.io.save(tmp_path / "kiln.npz", arrays)
    with np.load(tmp_path / "kiln.npz") as back:
        assert sorted(back) == sorted(arrays)
        assert back.zip.testzip() is None
        assert [back[str(i)] for i in (0, 9999, count - 1)] == [0, 9999, count - 1]


@pytest.mark.skipif("KILN_LARGE_TESTS" not in os.environ, reason="set KILN_LARGE_TESTS")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_zip64_of_a_member_past_4_gib_both_ways(tmp_path, save):
    path, size = tmp_path / "x.npz", 2**32 + 1000
    marks = [0, 2**31, 2**32, size - 1]
    large = np.zeros(size, np.uint8)
    large[marks] = [1, 2, 3, 4]
    save(path, a=large, b=np.int32(7))  # the second member starts past 4 GiB
    arrays = kiln.io.load(path)
    assert (arrays["a"].shape, arrays["a"].numpy()[marks].tolist(), arrays["b"].item()) == ((size,), [1, 2, 3, 4], 7)
    kiln.io.save(path, arrays)
    del arrays
    with zipfile.ZipFile(path) as archive:
        assert archive.getinfo("b.npy").header_offset > size
    with np.load(path) as back:
        assert (back["a"][marks].tolist(), back["b"]) == ([1, 2, 3, 4], 7)
    path.unlink()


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


def test_names_pick_arrays(tmp_path):
    np.savez_compressed(tmp_path / "x.npz", trees=np.array(["oak"]), notes=np.array([{}]), height=np.float32([3, 4]))
    for names in (["height"], "height", iter(["height"])):
        assert {name: x.tolist() for name, x in kiln.io.load(tmp_path / "x.npz", names=names).items()} == {
            "height": [3, 4]
        }
    with pytest.raises(kiln.Error, match=r'"width".*"height"'):
        kiln.io.load(tmp_path / "x.npz", names=["width"])
    with pytest.raises(ValueError, match="empty"):
        kiln.io.load(tmp_path / "x.npz", names=[])


def test_weights_load_from_shards(tmp_path):
    saved, model = kiln.nn.Linear(3, 2), kiln.nn.Linear(3, 2)
    for name, value in saved.state_dict().items():
        kiln.io.save(tmp_path / f"{name}.safetensors", {name: value})
    index = {"metadata": {"total_size": 32}, "weight_map": {name: f"{name}.safetensors" for name in ("weight", "bias")}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    kiln.load_weights(model, tmp_path / "model.safetensors.index.json")
    assert (model.weight.tolist(), model.bias.tolist()) == (saved.weight.tolist(), saved.bias.tolist())


def test_a_table_has_names_values_and_classes(tmp_path):
    (tmp_path / "t.csv").write_text("kg;kind\n0,5;pear\n2;\n1;fig\n")
    table = kiln.io.load_table(tmp_path / "t.csv")
    kg, kind = table.columns
    assert (table.rows(), kg.name, kg.is_text(), kg.values.tolist()) == (3, "kg", False, [0.5, 2, 1])
    assert (kind.number, kind.is_text(), kind.classes, kind.values.tolist()) == (2, True, ["fig", "pear"], [1, -1, 0])
    assert table.column("kind") is table.column("2") is kind
    np.testing.assert_equal(table.to_tensor().numpy(), [[0.5, 1], [2, np.nan], [1, 0]])
    with pytest.raises(kiln.Error, match=r"'price'.*'kg'"):
        table.column("price")


def test_every_table_option_works_in_every_load(tmp_path):
    options = {
        "separator": ":",
        "decimal": ",",
        "skip_lines": 1,
        "max_rows": 2,
        "header": True,
        "index_column": True,
        "missing": ["-9"],
        "text_columns": ["zip"],
        "skip_columns": "cost",
        "encoding": "cp1250",
        "comments": True,
        "empty_rows": False,
    }
    header = (Path(__file__).parents[2] / "io/include/kiln/io/table.h").read_text()
    assert (
        re.findall(r"(\w+) = \{\};", header.partition("struct Column")[0])
        == list(options)
        == list(inspect.signature(kiln.io.load_table).parameters)[1:]
    )
    path = tmp_path / "t.csv"
    path.write_text("1:2:3:4\nid:Łódź:zip:cost\n1:1.200:90:$1\n#2:5:5:$2\n:::\n3:-9:10:$3\nthe end\n", "cp1250")
    for matrix in (kiln.io.load_table(path, **options).to_tensor(), kiln.io.load_tensor(path, **options)):
        np.testing.assert_equal(matrix.numpy(), [[1200, 1], [np.nan, 0]])
    assert list(kiln.io.load(path, **options)) == ["zip", "Łódź"]
    for mistake in ({"header": 0}, {"sep": ":"}, {"separator": "::"}, {"skip_columns": [1]}):
        with pytest.raises(TypeError, match=next(iter(mistake))):
            kiln.io.load_tensor(path, **mistake)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig", "utf-16", "utf_16_be", "utf-32", "mac_roman", "cp850"])
def test_encodings_have_pythons_names(tmp_path, encoding):
    (tmp_path / "t.csv").write_text("größe,n\n1,2\n", encoding)
    assert list(kiln.io.load(tmp_path / "t.csv", encoding=encoding)) == ["größe", "n"]


@pytest.mark.parametrize("delimiter", [",", " ", "\t"])
def test_the_header_of_savetxt_gives_the_names(tmp_path, delimiter):
    np.savetxt(tmp_path / "t.txt", [[1, np.nan], [3, 4]], delimiter=delimiter, header=f"time{delimiter}speed")
    columns = {name: x.numpy() for name, x in kiln.io.load(tmp_path / "t.txt").items()}
    np.testing.assert_equal(columns, {"time": [1, 3], "speed": [np.nan, 4]})
