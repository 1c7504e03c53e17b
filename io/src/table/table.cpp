#include "kiln/io/table.h"

#include <algorithm>
#include <cmath>

#include "cell.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"
#include "kiln/ops.h"
#include "src/text.h"

namespace kiln::io {
namespace {

bool needs_f64(const Column& column) {
  if (!column.is_text()) return is_floating(column.values.dtype());
  return std::ranges::any_of(column.values.to_vector<int64_t>(), [](int64_t index) { return index < 0; });
}

Tensor reals_of(const Column& column) {
  if (column.is_text()) return where(column.values == -1, NAN, column.values.to(DType::f64));
  if (column.values.dtype() == DType::i64) {
    const std::vector<int64_t> wholes = column.values.to_vector<int64_t>();
    const auto rounded = std::ranges::find_if_not(wholes, detail::csv::is_exact_in_f64);
    if (rounded != wholes.end()) {
      fail("Table::to_tensor: f64 would round ", *rounded, " in row ", rounded - wholes.begin(), " of column ",
           detail::excerpt(column.name));
    }
  }
  return column.values.to(DType::f64);
}

}  // namespace

const Column& Table::column(const std::string& name) const {
  const auto found = std::ranges::find(columns, name, &Column::name);
  if (found != columns.end()) return *found;
  for (const Column& other : columns) {
    if (std::to_string(other.number) == name) return other;
  }
  std::vector<std::string> names(columns.size());
  std::ranges::transform(columns, names.begin(), &Column::name);
  fail("the table has no column ", detail::excerpt(name), "; its columns are ", detail::list_of(names));
}

Tensor Table::to_tensor() const {
  detail::forbid_in_trace("Table::to_tensor");
  const bool is_real = std::ranges::any_of(columns, needs_f64);
  TensorList parts;
  for (const Column& each : columns) {
    require(each.values.numel() == rows(), "Table::to_tensor: column ", detail::excerpt(each.name), " has ",
            each.values.numel(), " values, but the first has ", rows());
    parts.push_back(
        (is_real ? reals_of(each) : each.values.to(DType::i64)).detach().to(Device::cpu()).reshape({rows()}));
  }
  return parts.empty() ? empty({0, 0}, {DType::i64}) : stack(parts, 1).contiguous();
}

}  // namespace kiln::io
