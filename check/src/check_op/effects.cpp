#include "effects.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <iomanip>

#include "kiln/detail/unravel_index.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/require.h"

namespace kiln::op_check {
namespace {

using detail::concat;
using detail::unravel_index;

double roundings_of(DType dtype) {
  switch (dtype) {
    case DType::f64: return 4e-12;
    case DType::f32: return 4e-5;
    case DType::f16: return 8e-3;
    default: return 6.4e-2;
  }
}

/// A contiguous CPU tensor's elements.
class Elements {
 public:
  explicit Elements(const Tensor& tensor)
      : data_(static_cast<const std::byte*>(tensor.raw_data())),
        dtype_(tensor.dtype() == DType::boolean ? DType::u8 : tensor.dtype()) {}  // a poisoned bool is neither value

  double operator[](int64_t i) const {
    return with_dtype(dtype_, [&]<class T>() { return convert<double>(reinterpret_cast<const T*>(data_)[i]); });
  }
  bool has_same_bits(const Elements& other, int64_t i) const {
    const size_t size = size_of(dtype_);
    return dtype_ == other.dtype_ && std::memcmp(data_ + i * size, other.data_ + i * size, size) == 0;
  }

 private:
  const std::byte* data_;
  DType dtype_;
};

/// Two values, with as many digits as it takes to tell them apart.
std::pair<std::string, std::string> in_digits(double a, double b) {
  for (int digits = 6;; digits += 3) {
    std::pair texts{concat(std::setprecision(digits), a), concat(std::setprecision(digits), b)};
    if (texts.first != texts.second || digits > 17) return texts;
  }
}

using Compare = std::function<std::optional<std::string>(const Tensor&, const Tensor&)>;

std::optional<std::string> first_difference(const Effects& a, const Effects& b, const Compare& compare) {
  for (const auto list : {&Effects::outputs, &Effects::inputs}) {
    for (size_t i = 0; i < std::min((a.*list).size(), (b.*list).size()); ++i) {
      if (!(a.*list)[i].defined() || !(b.*list)[i].defined()) continue;
      if (const auto text = compare((a.*list)[i], (b.*list)[i]))
        return concat(list == &Effects::outputs ? "output " : "written input ", i, ' ', *text);
    }
  }
  return {};
}

}  // namespace

Effects effects_of(const Call& call, const TensorList& outputs, const TensorList& inputs) {
  const auto fetch = [](const Tensor& tensor) {
    return tensor.defined() ? tensor.detach().to(Device::cpu()).contiguous() : Tensor();
  };
  Effects effects;
  for (const Tensor& output : outputs) effects.outputs.push_back(fetch(output));
  for (size_t i = 0; i < inputs.size(); ++i) effects.inputs.push_back(call.writes(i) ? fetch(inputs[i]) : Tensor());
  return effects;
}

std::optional<std::string> difference(const Tensor& actual, const Tensor& wanted, const Tolerance& tolerance) {
  if (actual.shape() != wanted.shape()) return concat("is ", actual.shape(), " but should be ", wanted.shape());
  const DType dtype = actual.dtype();
  const Elements values(actual), wants(wanted);
  const int64_t count = actual.numel();
  double least_size = 1;
  for (int64_t i = 0; tolerance.by_largest && i < count; ++i) {
    if (std::isfinite(wants[i])) least_size = std::max(least_size, std::abs(wants[i]));
  }
  const double relative = tolerance.scale * roundings_of(coarser(dtype, tolerance.dtype));
  const auto agrees = [&](int64_t i) {
    if (!is_floating(dtype)) return dtype == wanted.dtype() ? values.has_same_bits(wants, i) : values[i] == wants[i];
    const double value = values[i], want = wants[i];
    if (std::isfinite(want) && std::abs(value - want) <= relative * (least_size + std::abs(want))) return true;
    const double rounded = with_floating(dtype, [&]<class T>() { return convert<double>(convert<T>(want)); });
    return value == rounded || (std::isnan(value) && std::isnan(want));  // what overflows the dtype is infinite
  };

  int64_t first = 0, wrong = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!agrees(i) && wrong++ == 0) first = i;
  }
  if (wrong == 0) return {};
  const auto [value, want] = in_digits(values[first], wants[first]);
  return concat("is ", value, " at ", unravel_index(first, actual.shape()), " but should be ", want, " (", wrong,
                " of ", count, " elements differ)");
}

std::optional<std::string> difference(const Effects& actual, const Effects& wanted, const Tolerance& tolerance) {
  return first_difference(actual, wanted,
                          [&](const Tensor& a, const Tensor& b) { return difference(a, b, tolerance); });
}

std::optional<std::string> change_between(const Effects& first, const Effects& second) {
  return first_difference(first, second, [](const Tensor& a, const Tensor& b) -> std::optional<std::string> {
    const Elements before(a), after(b);
    for (int64_t i = 0; i < a.numel(); ++i) {
      if (before.has_same_bits(after, i)) continue;
      const auto [one, other] = in_digits(before[i], after[i]);
      return concat("at ", unravel_index(i, a.shape()), " is ", one, ", then ", other);
    }
    return {};
  });
}

std::string describe(const TensorList& inputs) {
  constexpr size_t most = 6;
  std::string text;
  for (size_t i = 0; i < std::min(inputs.size(), most); ++i)
    text += concat(i > 0 ? ", " : "", inputs[i].defined() ? concat(inputs[i].dtype(), ' ', inputs[i].shape()) : "none");
  return inputs.size() > most ? text + ", ..." : text;
}

}  // namespace kiln::op_check
