#include "holding.h"

#include <algorithm>
#include <numeric>

#include "../passes/views.h"

namespace kiln::detail {
namespace {

/// Orders the axes as the output lies, and parts one that runs on from row to row. False if the formula would then walk
/// its other arrays in a worse order.
bool follow_rows(Formula& formula, const Host& host) {
  const int64_t row = host.call.output().size(-1);
  const auto strides = [&] { return host.first_given(formula).strides; };
  if (strides()[-1] != std::ranges::min(strides()) || strides()[-1] == 0) return false;
  formula.follow(strides());
  for (int axis = 0; axis < formula.sizes.rank() && formula.sizes.rank() < max_rank; ++axis) {
    const int64_t stride = strides()[axis], size = formula.sizes[axis];
    if (stride < row && stride * size > row && row % stride == 0 && size % (row / stride) == 0)
      formula.split_axis(axis, row / stride);
  }
  return true;
}

}  // namespace

std::optional<Segments> find_segments(const Formula& formula, const Host& host) {
  const std::optional<Matrix> own = find_matrix(formula);
  if (!own || (formula.reduces() && !own->holds_rows)) return {};
  const Axes columns = own->holds_rows ? own->columns : 1U << (formula.sizes.rank() - 1);
  const Axes rows = formula.all_axes() & ~columns;

  const Tensor& output = host.call.output();
  const Formula::Array& given = host.first_given(formula);
  const int64_t row = output.size(-1);
  Axes down = 0;
  int64_t first = row, last = 0, reach = 0;
  for (int axis = 0; axis < formula.sizes.rank(); ++axis) {
    if (given.strides[axis] >= row) down |= 1U << axis;
    if (has_dim(columns, axis)) reach += (formula.sizes[axis] - 1) * given.strides[axis];
  }
  for (const Formula::Node& node : formula.nodes) {
    if (!host.gives(node)) continue;
    if (node.dtype != output.dtype() || node.array.strides != given.strides) return {};
    first = std::min(first, node.array.offset);
    last = std::max(last, node.array.offset + reach);
  }
  const std::vector<Run> all_rows = runs_of(formula, given, down), across = runs_of(formula, given, rows & ~down);
  if ((rows & (rows + 1)) != 0 || all_rows.size() != 1 || across.size() != 1 || first >= row) return {};
  if (all_rows[0].stride != row || all_rows[0].size * row != output.numel()) return {};
  const int64_t count = across[0].size, stride = count > 1 ? across[0].stride : last + 1 - first;
  first -= first % stride;
  if (last >= first + stride || last + (count - 1) * stride >= row) return {};
  return Segments{{columns, rows, formula.count(columns), formula.count(rows), true, false}, first, stride, count};
}

// Other blocks are still at work, so the formulas must leave the host's operands alone.
FormulaList as_held(FormulaList formulas, const Host& host) {
  if (formulas.size() == 1 && as_epilogue(formulas.front(), host)) return {};
  const auto overwrites = [&](const Formula::Store& store) { return uses_storage(host.call, store.array.tensor); };
  for (Formula& formula : formulas) {
    const int given = host.count_gates(formula);
    if (given < (formula.reduces() ? 1 : 2) || std::ranges::any_of(formula.stores, overwrites)) return {};
    if (formula.stands_for_a_lookup || !follow_rows(formula, host) || !find_segments(formula, host)) return {};
  }
  return formulas;
}

Formula storing_columns(const Host& host, int64_t begin, int64_t end, int64_t unit) {
  const Tensor& output = host.call.output();
  const int64_t row = output.size(-1), size = std::gcd(unit, std::gcd(begin, end));
  Formula formula{output.device(), {output.numel() / row, (end - begin) / size, size}};
  const Formula::Array columns{output, begin, {row, size, 1}};
  formula.stores.push_back({columns, formula.add({Formula::Node::Kind::load, output.dtype(), columns})});
  return formula;
}

}  // namespace kiln::detail
