#include <cstring>

#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel.h"

namespace kiln {

Tensor detail::from_host(const void* values, size_t count, DType dtype, const Shape& shape,
                         const TensorOptions& options) {
  check_shape(shape);
  require_in("tensor", static_cast<size_t>(shape.numel()) == count, "shape ", shape, " needs ", shape.numel(),
             " values but got ", count);
  Tensor result;
  {
    const TracerScope untraced(nullptr);
    const Tensor host = empty(shape, {dtype});
    if (count > 0) std::memcpy(address_of(host), values, host.nbytes());
    result = host.to(options.dtype.value_or(dtype)).to(options.device);
  }
  if (Tracer* tracer = current_tracer()) tracer->add_constant(result);
  // A fixed step may write its tensor in place, and its next call must start from the same values.
  return fixed_tracer() != nullptr ? result.clone() : result;
}

Tensor tensor(std::initializer_list<Scalar> values, const TensorOptions& options) {
  return tensor(values, Shape{std::ssize(values)}, options);
}

Tensor tensor(std::initializer_list<Scalar> values, const Shape& shape, const TensorOptions& options) {
  DType common = values.size() == 0 ? DType::f64 : DType::boolean;
  for (const Scalar value : values) common = promote_types(common, value.dtype());
  const auto stored_as = [&]<class T>(DType usual) {
    std::vector<T> elements;
    elements.reserve(values.size());
    for (const Scalar value : values) elements.push_back(value.as<T>());
    return tensor(elements, shape, {options.dtype.value_or(usual), options.device});
  };
  return is_floating(common) ? stored_as.operator()<double>(DType::f32) : stored_as.operator()<int64_t>(common);
}

Tensor full(const Shape& size, Scalar value, const TensorOptions& options) {
  return empty(size, {options.dtype.value_or(is_floating(value.dtype()) ? DType::f32 : value.dtype()), options.device})
      .fill_(value);
}

Tensor zeros(const Shape& shape, const TensorOptions& options) { return empty(shape, options).fill_(0); }

Tensor ones(const Shape& shape, const TensorOptions& options) { return empty(shape, options).fill_(1); }

Tensor empty_like(const Tensor& input, const LikeOptions& options) {
  if (options.dtype || options.device) return empty(input.shape(), options.or_those_of(input));
  return detail::empty_strided(input.shape(), strides_like(input.shape(), input), input.dtype(), input.device());
}

Tensor full_like(const Tensor& input, Scalar value, const LikeOptions& options) {
  if (options.dtype || options.device) return full(input.shape(), value, options.or_those_of(input));
  return empty_like(input).fill_(value);
}

Tensor zeros_like(const Tensor& input, const LikeOptions& options) { return full_like(input, 0, options); }

Tensor ones_like(const Tensor& input, const LikeOptions& options) { return full_like(input, 1, options); }

Tensor eye(int64_t n, std::optional<int64_t> m, const TensorOptions& options) {
  Tensor identity = zeros({n, m.value_or(n)}, options);
  diagonal(identity).fill_(1);
  return identity;
}

}  // namespace kiln
