"""File names, as the extension takes them."""

import os
from typing import TypeAlias

Path: TypeAlias = str | os.PathLike[str]


def encoded(path: Path) -> bytes:
    """The name's bytes. A NUL, at which the system would cut it short, is an error."""
    name = os.fsencode(path)
    if b"\0" in name:
        raise ValueError(f"a path cannot hold a NUL, but got {path!r}")
    return name
