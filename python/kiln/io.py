"""Reading and writing tensors.

A file's format is found from its content: safetensors, .npy, .npz, what `torch.save` writes, IDX, an index of shards or
a table of text, each gzipped or not. Tensors are loaded on the CPU. Every error names the file.
"""

import codecs
import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from . import _kiln
from ._arguments import checked_state, names_in
from ._batches import Batches, batches
from ._datasets import ArrayDataset, Dataset, ImageFolder, Subset, map_tensors
from ._images import decode_image, encode_jpeg, encode_png, make_grid
from ._ops.functions import (
    load_image,
    load_metadata,
    map_tensor,
    random_resized_crop,
    resize,
    resize_and_crop,
    save_image,
)
from ._tensor import Tensor
from ._types import Path, encoded

__all__ = ["Column", "Table", "load", "load_metadata", "load_table", "load_tensor", "save", "save_table", "save_tensor"]

__all__ += ["ArrayDataset", "Batches", "Dataset", "ImageFolder", "Subset", "batches", "map_tensor", "map_tensors"]
__all__ += ["decode_image", "encode_jpeg", "encode_png", "load_image", "make_grid", "save_image"]
__all__ += ["random_resized_crop", "resize", "resize_and_crop"]

# Where iconv's name for an encoding is not Python's.
_ICONV_NAMES = {"utf-8-sig": "UTF-8", "mac-roman": "MACINTOSH"}


@dataclass(eq=False)
class Column:
    """One column of a table. `number` is its place in the file, from 1.

    `values` are int64, bool, or float64 with NaN where a cell is missing. For text they are indices into the sorted
    `classes`, or -1 where it is missing.
    """

    name: str
    number: int
    values: Tensor
    classes: list[str]

    def is_text(self) -> bool:
        """Whether `values` are indices into `classes`."""
        return bool(self.classes)


@dataclass(eq=False)
class Table:
    """The content of a CSV or TSV file. Its columns have distinct names and equal lengths."""

    columns: list[Column]

    def rows(self) -> int:
        """The length of each column."""
        return len(self.columns[0].values) if self.columns else 0

    def column(self, name: str) -> Column:
        """The column of this name, or else of this number, such as "1"."""
        found = [c for c in self.columns if c.name == name] or [c for c in self.columns if str(c.number) == name]
        if not found:
            raise _kiln.Error(f"the table has no column {name!r}; its columns are {[c.name for c in self.columns]}")
        return found[0]

    def to_tensor(self) -> Tensor:
        """[rows, columns]: int64 if that holds every cell, else float64 with NaN. Text gives its index."""
        return _kiln.table_to_tensor([(c.name, c.number, c.values, c.classes) for c in self.columns])


def _table_options(given: dict[str, Any]) -> dict[str, Any]:
    """With iconv's name for the encoding."""
    if not isinstance(encoding := given.get("encoding"), str):
        return given
    with contextlib.suppress(LookupError):  # iconv may still know it
        encoding = codecs.lookup(encoding).name.replace("_", "-").replace("-le", "le").replace("-be", "be")
    return given | {"encoding": _ICONV_NAMES.get(encoding, encoding)}


def load(
    path: Path, names: str | Iterable[str] | None = None, *, prefix: str = "", **options: Any
) -> dict[str, Tensor]:
    """A file's arrays, or the columns of a table with a header. One without a name is called "data".

    `names` picks some, and the others are not read. A table takes the options of `load_table`. An index such as
    "model.safetensors.index.json" gives the arrays of the files that it lists. With `prefix="model"`, it gives only
    "model.x" and its like, and calls it "x".

    In a file of `torch.save`, nested dicts and lists give dotted names. Nothing in it is executed, and an object that
    is neither a tensor nor plain data is an error, unless `names` or `prefix` leave it out.
    """
    picked = [] if names is None else names_in(names)
    if names is not None and not picked:
        raise ValueError("load: names is empty; leave it out to load all arrays")
    return _kiln.load(encoded(path), picked, _table_options(options), prefix)


def load_tensor(path: Path, **options: Any) -> Tensor:
    """The array of a file that holds exactly one. A table gives [rows, columns], and takes `load_table`'s options."""
    return _kiln.load_tensor(encoded(path), _table_options(options))


def load_table(
    path: Path,
    *,
    separator: str | None = None,
    decimal: str | None = None,
    skip_lines: int | None = None,
    max_rows: int | None = None,
    header: bool | None = None,
    index_column: bool | None = None,
    missing: Iterable[str] = (),
    text_columns: Iterable[str] = (),
    skip_columns: Iterable[str] = (),
    encoding: str | None = None,
    comments: bool | None = None,
    empty_rows: bool | None = None,
) -> Table:
    """Reads a table of text. What is ambiguous is an error that gives the line, and the option that settles it.

    What is left unset is found from the content, but for the encoding, which is UTF-8. A column is given by its name,
    or else by its number in the file, from "1".

    separator: one character; " " stands for any run of spaces and tabs.
    decimal: "." or ",". The other then groups thousands.
    skip_lines: the number of lines above the header, or the first row.
    max_rows: stop after so many rows.
    header: whether the first row holds the columns' names.
    index_column: whether the first column only labels the rows, and is left out.
    missing: more spellings of a missing cell, such as "-999".
    text_columns: columns of class names, whatever they look like.
    skip_columns: columns to leave out.
    encoding: such as "cp1250" or "utf-16".
    comments: whether a line that starts with # is a comment, or cells.
    empty_rows: whether a row of only empty cells is kept, as missing values.
    """
    given = {name: value for name, value in locals().items() if name != "path"}
    return Table([Column(*fields) for fields in _kiln.load_table(encoded(path), _table_options(given))])


def save(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Writes tensors from any device: as .npz or .npy if `path` ends so, else as safetensors, which has metadata.

    An extension of another format, such as ".png", is an error. Whatever happens meanwhile, `path` holds either its
    old content or all of the new.
    """
    _kiln.save(encoded(path), checked_state("save", tensors), dict(metadata or {}))


def save_table(path: Path, table: Table | Mapping[str, Tensor]) -> None:
    """Writes a table, or vectors by name, as CSV in UTF-8, or with tabs if `path` ends in ".tsv".

    No digit is lost. A name or class that would not be read back as it is, such as an empty one, is an error.
    """
    if not isinstance(table, Table):
        table = Table([Column(name, 0, values, []) for name, values in checked_state("save_table", table).items()])
    _kiln.save_table(encoded(path), [(c.name, c.number, c.values, c.classes) for c in table.columns])


def save_tensor(path: Path, tensor: Tensor, metadata: Mapping[str, str] | None = None) -> None:
    """As `save`, for one tensor. Where the format has names, it is called "data"."""
    _kiln.save_tensor(encoded(path), tensor, dict(metadata or {}))
