#pragma once

#include "kiln/detail/op_attrs.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/op.h"

namespace kiln::detail {

/// Element i of an arange of `T`, computed in i64 or f64.
template <class T>
class Ramp {
 public:
  explicit Ramp(const ArangeAttrs& attrs) : start_(attrs.start.as<Wide>()), step_(attrs.step.as<Wide>()) {}

  KILN_HOST_DEVICE T operator()(int64_t i) const { return convert<T>(start_ + static_cast<Wide>(i) * step_); }

 private:
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;  // unsigned, so that sums wrap

  Wide start_, step_;
};

}  // namespace kiln::detail
