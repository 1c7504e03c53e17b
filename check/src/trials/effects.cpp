#include "effects.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iomanip>

#include "kiln/detail/tensor_access.h"
#include "kiln/detail/unravel_index.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/require.h"
#include "placement.h"

namespace kiln::checking {
namespace {

using detail::unravel_index;

/// Of `count` elements from `first`.
bool has_same_bits(const Result& a, const Result& b, int64_t first, int64_t count = 1) {
  const size_t size = size_of(a.tensor.dtype());
  const auto at = [&](const Result& result) { return detail::storage_of(result.tensor).data() + first * size; };
  return a.tensor.dtype() == b.tensor.dtype() && (count == 0 || std::memcmp(at(a), at(b), count * size) == 0);
}

/// Two values, with as many digits as it takes to tell them apart.
std::pair<std::string, std::string> in_digits(double a, double b) {
  for (int digits = 6;; digits += 3) {
    const auto text = [&](double value) {
      return std::isnan(value) ? "NaN" : concat(std::setprecision(digits), value);
    };
    if (text(a) != text(b) || digits > 17) return {text(a), text(b)};
  }
}

double floor_of(const Result& wanted, const Tolerance& tolerance) {
  if (!tolerance.is_adaptive) return wanted.role == Role::gradient ? std::max(typical_size(wanted.values, 1), 1.0) : 1;
  // A few elements say little of the terms that were added up for them, and zeros that are only rounded say nothing.
  // A 16-bit gradient's small elements are often differences of terms as large as its largest.
  const bool cancels = wanted.role == Role::gradient && size_of(tolerance.dtype) == 2;
  const double typical = std::max(typical_size(wanted.values, 0.9), cancels ? typical_size(wanted.values, 1) / 4 : 0);
  return typical < 1e-9 ? 1 : std::max(typical, std::min(4.0 / static_cast<double>(wanted.values.size()), 1.0));
}

}  // namespace

std::string name_in(const std::vector<std::string>& names, const char* kind, size_t i) {
  return i < names.size() && !names[i].empty() ? names[i] : std::string(kind) + ' ' + std::to_string(i);
}

Result::Result(std::string name, Tensor on_cpu, Role kind)
    : operand(std::move(name)), role(kind), tensor(std::move(on_cpu)), values(tensor.numel()), slack(tensor.numel()) {
  const DType stored = tensor.dtype() == DType::boolean ? DType::u8 : tensor.dtype();  // a poisoned bool is neither
  with_dtype(stored, [&]<class T>() {
    const auto* const elements = reinterpret_cast<const T*>(detail::storage_of(tensor).data());
    std::transform(elements, elements + values.size(), values.begin(), [](T x) { return convert<double>(x); });
  });
}

std::string Result::title() const {
  return (role == Role::gradient ? "the gradient of " : role == Role::written_input ? "written " : "") + operand;
}

void add_result(Effects& effects, Role role, size_t index, std::string operand, const Tensor& tensor) {
  if (tensor.defined()) effects.insert_or_assign({role, index}, Result(std::move(operand), fetched(tensor), role));
}

bool all_outputs(const Effects& effects, bool (*holds)(double)) {
  return std::ranges::all_of(effects, [&](const auto& entry) {
    return entry.second.role == Role::gradient || std::ranges::all_of(entry.second.values, holds);
  });
}

int64_t output_elements(const Effects& effects) {
  int64_t count = 0;
  for (const auto& [key, result] : effects) count += result.role == Role::gradient ? 0 : std::ssize(result.values);
  return count;
}

double Tolerance::relative() const {
  return scale * (dtype == DType::f64 ? 4e-12 : dtype == DType::f32 ? 4e-5 : dtype == DType::f16 ? 8e-3 : 6.4e-2);
}

std::optional<std::string> difference(const Result& actual, const Result& wanted, const Tolerance& tolerance) {
  const Shape& shape = actual.tensor.shape();
  if (shape != wanted.tensor.shape())
    return concat(actual.title(), " is ", shape, " but should be ", wanted.tensor.shape());
  const int64_t count = shape.numel();
  if (has_same_bits(actual, wanted, 0, count)) return {};
  const DType dtype = actual.tensor.dtype();
  const bool is_exact = !is_floating(dtype), has_one_dtype = dtype == wanted.tensor.dtype();
  const double floor = floor_of(wanted, tolerance);
  const double relative = Tolerance{coarser(dtype, tolerance.dtype), tolerance.scale}.relative();
  const auto agrees = [&](int64_t i) {
    const double value = actual.values[i], want = wanted.values[i], slack = actual.slack[i] + wanted.slack[i];
    if (slack == INFINITY || (is_exact && slack > 0)) return true;
    if (is_exact) return has_one_dtype ? has_same_bits(actual, wanted, i) : value == want;
    if (std::isfinite(want) && std::abs(value - want) <= relative * (floor + std::abs(want)) + slack) return true;
    const double rounded = with_floating(dtype, [&]<class T>() { return convert<double>(convert<T>(want)); });
    return value == rounded || (std::isnan(value) && std::isnan(want));  // what overflows the dtype is infinite
  };

  int64_t first = 0, wrong = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!agrees(i) && wrong++ == 0) first = i;
  }
  if (wrong == 0) return {};
  const auto [value, want] = in_digits(actual.values[first], wanted.values[first]);
  return concat(actual.title(), " is ", value, " at ", unravel_index(first, shape), " but should be ", want, " (",
                wrong, " of ", count, " elements differ)");
}

std::vector<Difference> differences(const Effects& actual, const Effects& wanted, const Tolerance& tolerance) {
  std::vector<Difference> found;
  for (const auto& [key, result] : actual) {
    if (!wanted.contains(key)) continue;
    if (auto text = difference(result, wanted.at(key), tolerance)) found.push_back({&result, std::move(*text)});
  }
  return found;
}

std::optional<Change> change_between(const Result& first, const Result& second, Sameness sameness) {
  const Shape& shape = first.tensor.shape();
  if (shape != second.tensor.shape()) return Change{{}, concat("is ", shape, ", then ", second.tensor.shape())};
  if (has_same_bits(first, second, 0, shape.numel())) return {};
  const bool may_round = sameness == Sameness::values && is_floating(first.tensor.dtype());
  const double noise = may_round ? precision_of(first.tensor.dtype()).reordering() : -1;
  const double largest = typical_size(first.values, 1);
  Change change;
  for (int64_t i = 0; i < shape.numel(); ++i) {
    const double a = first.values[i], b = second.values[i];
    if (first.slack[i] == INFINITY || has_same_bits(first, second, i) || (std::isnan(a) && std::isnan(b))) continue;
    if (!may_round || !(std::abs(a - b) <= noise * largest)) change.places.push_back(i);
  }
  if (change.places.empty()) return {};
  const auto [one, other] = in_digits(first.values[change.places[0]], second.values[change.places[0]]);
  change.text = concat("at ", unravel_index(change.places[0], shape), " is ", one, ", then ", other);
  return change;
}

std::string describe(const TensorList& inputs) {
  constexpr size_t most = 6;
  std::string text;
  for (size_t i = 0; i < std::min(inputs.size(), most); ++i)
    text += concat(i > 0 ? ", " : "", inputs[i].defined() ? concat(inputs[i].dtype(), ' ', inputs[i].shape()) : "none");
  return inputs.size() > most ? text + ", ..." : text;
}

}  // namespace kiln::checking
