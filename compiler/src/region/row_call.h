#pragma once

#include <functional>

#include "../passes/product_parts.h"
#include "region.h"

namespace kiln::detail {

/// No value of a region is wider.
inline constexpr int64_t most_region_columns = 512;

/// A formula whose outer axes count the rows of a region.
struct RowFormula {
  Formula formula;
  Axes rows;

  Axes columns() const { return formula.all_axes() & ~rows; }
};

/// What a call does to each row: one of a product with a weight, a sum of outer products, and some formulas.
struct RowCall {
  std::optional<Product> product = {};
  bool is_outer = false;
  std::vector<RowFormula> formulas = {};

  /// These call ops that must run before the region, and that read only this tensor.
  std::vector<std::function<void()>> preparations = {};
  Tensor prepared_from = {};
};

/// None unless the step can be done row by row, for this many rows.
std::optional<RowCall> row_call_at(const Rewriter& rewriter, int step, int64_t rows);

}  // namespace kiln::detail
