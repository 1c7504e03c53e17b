"""kiln.io.save_table, read back by kiln, the csv module and pandas."""

import csv
import math
import random

import kiln
import numpy as np
import pytest
from kiln.io import Column, Table

TEXTS = [
    "pear",
    "a,b",
    'say "x"',
    "two\nlines",
    "größe 損失",
    "a;2;3;4;b",
    "x\t1\t2\ty",
    "# note",
    "room 1 2 3",
    "=1+x",
]
REALS = [0.1, -0.0, 1.234, 950.0, 1e22, 5e-324, 1.7976931348623157e308, math.nan, math.inf, -math.inf, 1 / 3]
WHOLES = [0, 1, -7, 1234, 2**63 - 1, -(2**63)]


def random_column(rng, name, rows, device):
    pool, dtype = rng.choice([(TEXTS, "int64"), (REALS, "float64"), (WHOLES, "int64"), ([True, False], "bool")])
    cells = [rng.choice(pool) for _ in range(rows)]
    classes = sorted(set(cells)) if pool is TEXTS else []
    values = [classes.index(cell) for cell in cells] if classes else cells
    return Column(name, 0, kiln.tensor(np.array(values, dtype), device=device), classes), cells


@pytest.mark.filterwarnings("ignore:.*float_precision")
@pytest.mark.parametrize(("name", "separator"), [("t.csv", ","), ("t.tsv", "\t")])
def test_random_tables_come_back_the_same(device, tmp_path, name, separator):
    pandas, rng, path = pytest.importorskip("pandas"), random.Random(0), tmp_path / name
    for _ in range(150):
        names, rows = (
            rng.sample(["x", "y z", "a, b", 'q"', "é\nè", "#n", "p;q", "1"], rng.randint(1, 4)),
            rng.randint(1, 12),
        )
        columns, cells = zip(*(random_column(rng, each, rows, device) for each in names), strict=True)
        kiln.io.save_table(path, Table(list(columns)))

        options = {"header": True} if all(column.classes for column in columns) else {}
        for back, column in zip(kiln.io.load_table(path, **options).columns, columns, strict=True):
            assert (back.name, back.classes, back.values.dtype) == (column.name, column.classes, column.values.dtype)
            np.testing.assert_equal(back.values.tolist(), column.values.tolist())
        with open(path, newline="", encoding="utf-8") as file:
            header, *lines = csv.reader(file, delimiter=separator, strict=True)
        assert (header, lines) == (names, [[str(cell) for cell in row] for row in zip(*cells, strict=True)])
        frame = pandas.read_csv(path, sep=separator, float_precision="round_trip")
        np.testing.assert_equal(frame.to_dict("list"), dict(zip(names, cells, strict=True)))


def test_missing_text_narrow_dtypes_and_no_rows(tmp_path):
    path = tmp_path / "t.csv"
    kiln.io.save_table(path, Table([Column("kind", 1, kiln.tensor([1, -1, 0, -1]), ["NA", "fig"])]))
    assert path.read_text() == '"kind"\n"fig"\n""\n"NA"\n""\n'
    assert kiln.io.load_table(path).column("kind").values.tolist() == [1, -1, 0, -1]
    vectors = {
        "f": kiln.tensor([0.1, 2]),
        "b": kiln.tensor([0.1, 2], dtype="bfloat16"),
        "u": kiln.ones(2, dtype="uint8"),
    }
    kiln.io.save_table(path, vectors)
    assert {name: x.tolist() for name, x in kiln.io.load(path).items()} == {n: x.tolist() for n, x in vectors.items()}
    kiln.io.save_table(path, {"x": kiln.zeros(0), "y": kiln.zeros(0)})
    assert [(column.name, len(column.values)) for column in kiln.io.load_table(path).columns] == [("x", 0), ("y", 0)]


def test_what_would_not_come_back_is_refused_and_the_old_file_stays(tmp_path):
    path, index = tmp_path / "t.csv", kiln.tensor([0, 1])
    path.write_text("old")
    for columns, message in [
        ([], "no column"),
        ([("", index, [])], "empty"),
        ([("x", index, []), ("x", index, [])], "two columns"),
        ([("x", index, []), ("y", index[:1], [])], 'column "y": it has 1 values'),
        ([("x", kiln.ones(2, 2), [])], r"\[2, 2\]"),
        ([("x", index, ["a"])], "row 1 has the index 1"),
        ([("x", index, ["a", "a "])], "space"),
        ([("x", index, ["a", "b\rc"])], "control"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            kiln.io.save_table(path, Table([Column(name, 0, values, classes) for name, values, classes in columns]))
    assert path.read_text() == "old"
    with pytest.raises(kiln.Error, match="another format"):
        kiln.io.save_table(tmp_path / "t.xlsx", {"x": index})
