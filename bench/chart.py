#!/usr/bin/env python3
"""Turns the JSON of `./dev bench` into an SVG chart or a Markdown table, on stdout."""

import argparse
import json
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

ROW, TOP, PANEL, GAP, LETTER = 18, 78, 260, 64, 7.2  # pixels
INK, FAINT, RULE, BLUE, ORANGE = "#1f2328", "#59636e", "#d8dee4", "#2a6fbb", "#d9730d"


@dataclass(frozen=True)
class Row:
    case: str
    device: str
    us: float
    peer_us: float | None
    floor_us: float | None  # the zoo has none

    @property
    def speedup(self) -> float | None:
        return None if self.peer_us is None else self.peer_us / self.us

    @property
    def share(self) -> float | None:
        return None if self.floor_us is None else self.floor_us / self.us


def read_rows(path: Path) -> Iterator[Row]:
    lines = [json.loads(text) for text in filter(str.strip, path.read_text().splitlines())]
    peers = {line["case"]: line["us"] for line in lines if line.get("library") == "torch"}  # the zoo's
    for line in lines:
        if line.get("library") == "torch":
            continue
        if line["us"] is None:
            print(f"left out, because it failed: {line['case']}", file=sys.stderr)
            continue
        numbers = line["us"], line.get("peer_us", peers.get(line["case"])), line.get("floor_us")
        yield Row(line["case"], line["device"], *numbers)


def microseconds(us: float) -> str:
    return f"{us:.{2 if us < 10 else 1 if us < 1000 else 0}f}"


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1}f}\N{MULTIPLICATION SIGN}"


def markdown(rows: list[Row]) -> Iterator[str]:
    yield "| Case | kiln, µs | PyTorch, µs | Speed-up | Floor, µs | Share of the floor |"
    yield "|---|--:|--:|--:|--:|--:|"
    for row in rows:
        cells = [
            f"`{row.case}`".replace("|", r"\|"),
            microseconds(row.us),
            microseconds(row.peer_us) if row.peer_us else "",
            times(row.speedup) if row.speedup else "",
            microseconds(row.floor_us) if row.floor_us is not None else "",
            f"{row.share:.0%}" if row.share is not None else "",
        ]
        yield f"| {' | '.join(cells)} |"


def label(x: float, y: float, words: str, anchor: str = "start", colour: str = INK, weight: str = "normal") -> str:
    style = f'text-anchor="{anchor}" fill="{colour}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def tick(x: float, words: str, row_count: int) -> Iterator[str]:
    yield box(x - 0.5, TOP, 1, ROW * row_count, RULE)
    yield label(x, TOP - 6, words, "middle", FAINT)


def bar(index: int, start: float, end: float, words: str, colour: str) -> Iterator[str]:
    yield box(min(start, end), TOP + ROW * index + 3, max(abs(end - start), 1), ROW - 6, colour)
    yield label(max(start, end) + 4, TOP + ROW * index + 13, words)


def speedup_panel(rows: list[Row], left: float) -> Iterator[str]:
    """On a logarithmic scale, with bars that start where kiln and the peer are level."""
    powers = [0.0, 1.0, *(math.log2(row.speedup) for row in rows if row.speedup)]
    low, high = math.floor(min(powers)), math.ceil(max(powers))

    def place(power: float) -> float:
        return left + PANEL * (power - low) / (high - low)

    yield label(left, TOP - 26, "Speed-up over PyTorch", weight="bold")
    for power in range(low, high + 1):
        yield from tick(place(power), str(2**power) if power >= 0 else f"1/{2**-power}", len(rows))
    for index, row in enumerate(rows):
        if row.speedup:
            colour = BLUE if row.speedup >= 1 else ORANGE
            yield from bar(index, place(0), place(math.log2(row.speedup)), times(row.speedup), colour)


def share_panel(rows: list[Row], left: float) -> Iterator[str]:
    yield label(left, TOP - 26, "Share of the floor's speed", weight="bold")
    for share in (0, 0.25, 0.5, 0.75, 1):
        yield from tick(left + PANEL * share, f"{share:.0%}", len(rows))
    for index, row in enumerate(rows):
        if row.share is not None:
            yield from bar(index, left, left + PANEL * min(row.share, 1.05), f"{row.share:.0%}", BLUE)


def svg(rows: list[Row]) -> Iterator[str]:
    left = round(24 + LETTER * max(len(row.case) for row in rows))
    has_floors = any(row.floor_us is not None for row in rows)
    width, height = left + (2 if has_floors else 1) * (PANEL + GAP), TOP + ROW * len(rows) + 16
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield box(0, 0, width, height, "white")
    yield label(12, 22, "kiln on " + " and ".join(sorted({row.device for row in rows})), weight="bold")
    for index, row in enumerate(rows):
        yield label(left - 12, TOP + ROW * index + 13, row.case, "end")
    yield from speedup_panel(rows, left)
    if has_floors:
        yield from share_panel(rows, left + PANEL + GAP)
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="written by --json")
    parser.add_argument("--markdown", action="store_true", help="print the table instead of the chart")
    parser.add_argument("--filter", default="", metavar="REGEX", help="only the cases that match")
    parser.add_argument("--exclude", default="^streaming", metavar="REGEX", help="not these; default: %(default)s")
    options = parser.parse_args()
    try:
        rows = [row for path in options.files for row in read_rows(path)]
        rows = [row for row in rows if re.search(options.filter, row.case) and not re.search(options.exclude, row.case)]
    except (OSError, re.error) as error:
        sys.exit(f"error: {error}")
    except (ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: the input is not what `./dev bench --json` writes: {error!r}")
    if not rows:
        sys.exit("error: no case is left to show")
    print("\n".join(markdown(rows) if options.markdown else svg(rows)))


if __name__ == "__main__":
    main()
