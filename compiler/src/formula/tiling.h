#pragma once

#include "formula.h"

/// How a formula's positions are shared out, and what it then costs.
namespace kiln::detail {

/// A formula's positions as a matrix. A reduction runs either along each row, which a few threads then hold whole so
/// that later nodes can use its result, or down the columns. One of the second kind is a total, and can only be stored.
struct Matrix {
  Axes columns, rows;  // the axes that count each
  int64_t column_count, row_count;
  bool holds_rows;
  bool is_turned;           // the innermost axis counts rows
  bool transposes = false;  // some large array lies closest along the rows, though the matrix is not turned

  bool is_total(const Formula::Node& node) const {
    return node.kind == Formula::Node::Kind::reduction && !(holds_rows && node.reduced == columns);
  }
};

/// None if the formula's reductions, or the stores of their results, fit no matrix. The formula must be simplified.
std::optional<Matrix> find_matrix(const Formula& formula);
/// The same, where there is known to be one.
Matrix matrix_of(const Formula& formula);

bool has_totals(const Formula& formula, const Matrix& matrix);

/// Positions in which an array's elements are evenly spaced.
struct Run {
  int64_t size, stride;
};
/// An array's way through the rows or the columns, from the innermost run. There is at least one.
std::vector<Run> runs_of(const Formula& formula, const Formula::Array& array, Axes axes);

/// What a GPU's block takes at a time: a chunk of the rows, in one tile of the columns. Each thread has `slots` packs
/// of `width` neighbours, which lie along its row if that is held, and otherwise in different rows.
struct GpuTile {
  static constexpr int threads = 256;

  int width, slots, column_lanes;
  int64_t column_tiles, chunks;
};
GpuTile gpu_tile(const Formula& formula, const Matrix& matrix);

/// The same for a formula whose rows lie in a tile that a kernel holds. Only the first three members are set.
GpuTile held_tile(const Formula& formula, const Matrix& matrix);

/// Whether the array's elements at `width` neighbouring positions can move in one access.
bool is_packed(const Formula::Array& array, int width);

/// Whether the array repeats, and yet a GPU's neighbouring threads would fetch its elements from different lines each
/// time. The order of the axes follows the large arrays.
bool is_scattered(const Formula& formula, const Formula::Array& array);

/// The rows and columns that a CPU's thread takes at a time.
struct CpuTile {
  int64_t rows, columns;
};
CpuTile cpu_tile(const Formula& formula, const Matrix& matrix);

/// Has several blocks or threads each take a part of a formula's totals, if it is large, and gives the formulas that
/// add those parts up, in a fixed order, in a later launch. It makes the tensors between them. Every formula must go
/// through this before it runs, and is not simplified or joined afterwards.
FormulaList split_totals(Formula& formula);
/// The same with so many parts, however small it is.
FormulaList split_totals(Formula& formula, int64_t parts);
/// Whether that would change it.
bool needs_splitting(const Formula& formula);

/// A guess at the time of one launch, by which to compare two ways to do the same work. A kernel that was written by
/// hand for its reductions or its index does them with less effort.
double estimate_seconds(const FormulaList& formulas, bool is_handwritten = false);

}  // namespace kiln::detail
