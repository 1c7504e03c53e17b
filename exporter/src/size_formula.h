#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace kiln::exporter {

/// What one number was in each of several traces; NaN where that is not known.
using Series = std::vector<double>;

/// Whether they are equal wherever both are known.
bool agree(const Series& a, const Series& b);
/// The number, unless it changes.
std::optional<double> constant_value(const Series& series);

/// Arithmetic on the sizes of tensors.
struct SizeFormula {
  Series values;
  int size = -1;        ///< Which size it is, if it is just that.
  std::string op = {};  ///< Else an ONNX op, or nothing for a constant. In integers "Div" rounds down.
  std::vector<SizeFormula> operands = {};
  bool is_real = false;  ///< Whether the whole is computed in f64, and not in i64.
};

/// The simplest of the usual formulas that gives the wanted number in every trace, from these sizes.
std::optional<SizeFormula> find_formula(const Series& wanted, std::span<const Series> sizes);

}  // namespace kiln::exporter
