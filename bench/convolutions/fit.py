"""Fits the rates of ops/conv2d/estimate/ to the files of `./dev bench convolutions --counts`, and prints rates.h.

Each estimate should be near its time, and among the ways to run one case the fastest should have the least.
"""

import argparse
import csv
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

HEADER = """#pragma once

#include "conv2d/estimate/work.h"

// Written by bench/convolutions/fit.py, from times on an H100.
namespace kiln::detail::conv {{

// clang-format off
inline constexpr Rates fitted_rates[] = {{
{rows}
}};
// clang-format on

}}  // namespace kiln::detail::conv"""
COLUMNS = ["launch", "bytes", "repacks", "copied", "rounds", "products", "loaded", "stored", "chain"]
STEPS = 600
NEAR = 0.15  # as a logarithm: an estimate this close is good enough
UNSURE = 0.08  # estimates this close share the choice, which makes that smooth


class Timings:
    """A row for each way to run each case."""

    def __init__(self, files: list[Path]) -> None:
        rows = [[f"{file} {row[0]}", *row[1:]] for file in files for row in csv.reader(file.read_text().splitlines())]
        self.cases, self.case = np.unique([row[0] for row in rows], return_inverse=True)
        self.methods, self.method = np.unique([row[1] for row in rows], return_inverse=True)
        numbers = np.array([row[2:] for row in rows], np.float64)
        self.us, self.counts = numbers[:, 0], numbers[:, 1:]
        self.loss = np.log(self.us / self.least(self.us))

    def least(self, values: Floats) -> Floats:
        """For each row, the least of its case."""
        result = np.full(len(self.cases), np.inf)
        np.minimum.at(result, self.case, values)
        return result[self.case]

    def total(self, values: Floats) -> Floats:
        return np.bincount(self.case, values)[self.case].astype(np.float64)

    def first_rates(self) -> Floats:
        """Each count explains a fifth of the time where it is large."""
        shares = [self.counts[self.method == i] / self.us[self.method == i, None] for i in range(len(self.methods))]
        large = np.array([np.quantile(share, 0.95, axis=0) for share in shares])
        return np.where(large > 0, 0.2 / np.maximum(large, 1e-30), 0.0)

    def gradient(self, rates: Floats, chooses: bool) -> Floats:
        """By the rates' logarithms."""
        terms = self.counts * rates[self.method]
        estimate = np.log(terms.sum(1))
        weight = np.maximum(np.exp(-self.loss), 0.1)  # a slow way needs only a rough estimate
        slope = np.clip((estimate - np.log(self.us)) / NEAR, -1, 1) * weight / weight.sum()
        if chooses:
            share = np.exp((self.least(estimate) - estimate) / UNSURE)
            share /= self.total(share)
            regret = self.loss + 2 * np.maximum(self.loss - NEAR, 0)
            slope -= share * (regret - self.total(share * regret)) / UNSURE / len(self.cases)
        result = np.zeros_like(rates)
        np.add.at(result, self.method, terms * (slope / terms.sum(1))[:, None])
        return result


def fit(timings: Timings) -> Floats:
    """By Adam, on logarithms, so that no rate falls below zero."""
    rates = timings.first_rates()
    mean, square = np.zeros_like(rates), np.zeros_like(rates)
    for step in range(1, STEPS + 1):
        gradient = timings.gradient(rates, chooses=step > STEPS // 3)
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient**2 - square)
        direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-9)
        rates = rates * np.exp(-0.1 * (1 - step / STEPS) * direction)
    return rates


def header(methods: list[str], rates: Floats) -> str:
    width = max(map(len, methods)) + 3
    names = "    //" + " " * width + "  ".join(f"{name:>8}" for name in COLUMNS)
    rows = [
        "    {" + f'"{method}",'.ljust(width) + "{" + ", ".join(f"{rate:8.2g}" for rate in row) + "}},"
        for method, row in zip(methods, rates, strict=True)
    ]
    return HEADER.format(rows="\n".join([names, *rows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    timings = Timings(parser.parse_args().files)
    print(header(timings.methods.tolist(), fit(timings)))


if __name__ == "__main__":
    main()
