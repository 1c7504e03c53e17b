#pragma once

#include "epilogue.h"
#include "tiling.h"

/// Formulas as the epilogue of a host that holds a tile of its output: see `EpilogueHost::plan_holding`. Each row of
/// such a formula's matrix reads one *segment*, a run of columns in one row of that output. A norm's segment is the
/// whole row, and a rotation's is a head.
namespace kiln::detail {

struct Segments {
  Matrix matrix;
  int64_t first, stride, count;  // in each row of the output
};

/// None unless the formula has segments, with its axes as they are.
std::optional<Segments> find_segments(const Formula& formula, const Host& host);

/// The formulas with their axes so ordered. None unless each has segments, and needs several columns at once in a way
/// that no other epilogue allows.
FormulaList as_held(FormulaList formulas, const Host& host);

/// The formula that stores these columns of the host's output, in segments of a size that divides all three numbers.
Formula storing_columns(const Host& host, int64_t begin, int64_t end, int64_t unit);

}  // namespace kiln::detail
