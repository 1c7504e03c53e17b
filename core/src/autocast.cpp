#include "kiln/autocast.h"

#include "kiln/kernel/require.h"

namespace kiln {
namespace {

thread_local std::optional<DType> current;

bool is_cast(const Tensor& x) { return current && x.defined() && is_floating(x.dtype()) && x.dtype() != DType::f64; }

}  // namespace

Autocast::Autocast(std::optional<DType> dtype) : previous_(current) {
  require_in("Autocast", !dtype || dtype == DType::bf16 || dtype == DType::f16, "the dtype must be bf16 or f16, not ",
             dtype.value_or(DType::f32));
  current = dtype;
}

Autocast::~Autocast() { current = previous_; }

std::optional<DType> autocast_dtype() { return current; }

std::optional<DType> best_autocast_dtype(Device device) {
  if (device.is_cpu()) return std::nullopt;
  return device.compute_capability() >= 80 ? DType::bf16 : DType::f16;
}

Tensor autocast_down(const Tensor& x) { return is_cast(x) ? x.to(*current) : x; }

Tensor autocast_up(const Tensor& x) { return is_cast(x) ? x.to(DType::f32) : x; }

}  // namespace kiln
