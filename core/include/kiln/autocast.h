#pragma once

#include <optional>

#include "kiln/tensor.h"

namespace kiln {

/// Mixed precision on this thread until the scope ends, on any device. Products, convolutions and attention cast their
/// f32 operands to `dtype`, bf16 or f16, and losses and long sums cast theirs to f32. With `std::nullopt` it is off.
class Autocast {
 public:
  explicit Autocast(std::optional<DType> dtype);
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  std::optional<DType> previous_;
};

/// The dtype of this thread's innermost `Autocast`. A compiled step has a plan for each.
std::optional<DType> autocast_dtype();

/// The dtype for `Autocast` that this device has matrix units for: bf16 from compute capability 8.0 on; f16, which
/// needs a `GradScaler`, on an older GPU; and none on the CPU.
std::optional<DType> best_autocast_dtype(Device device);

/// For the function that wraps an op: under `Autocast`, an f32 or 16-bit tensor in the scope's dtype, and in f32.
/// Any other tensor, defined or not, is returned as it is.
Tensor autocast_down(const Tensor& x);
Tensor autocast_up(const Tensor& x);

}  // namespace kiln
