#include "kiln/detail/foreign_function.h"

#include "kiln/detail/pointer_guard.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/custom_gradient.h"
#include "sandbox.h"

namespace kiln::detail {

TensorList record_foreign_call(const std::string& name, const TensorList& inputs, const TensorList& outputs,
                               const std::function<TensorList(const TensorList&)>& rule) {
  const auto backward = [rule, count = outputs.size()](const Backward& b) {
    const PointerGuard off(false);  // the other library is told the strides
    TensorList upstream(count);
    for (size_t i = 0; i < count; ++i) upstream[i] = b.has_grad(i) ? b.grad(i) : Tensor();
    return rule(upstream);
  };
  const auto forward = [&](const TensorList& /*detached*/) { return outputs; };
  return CustomGradient{.name = name, .forward = forward, .backward = backward}.call(inputs);
}

Layout layout_of(const Tensor& tensor) { return impl_of(tensor); }

Tensor whole_storage(const Tensor& tensor) {
  const auto count = static_cast<int64_t>(storage_of(tensor).bytes() / size_of(tensor.dtype()));
  return make_tensor({{count}, {1}, 0, tensor.dtype(), tensor.device()}, impl_of(tensor).storage);
}

bool is_memory_guarded() { return current_memory_source() != nullptr; }

Tensor guarded_buffer(const Shape& shape, const Strides& strides, DType dtype, Device device, std::string origin) {
  const Layout layout{shape, strides, 0, dtype, device};
  Tensor buffer = make_tensor(layout, std::make_shared<Storage>(device, span_bytes(layout)));
  storage_of(buffer).allocate();
  if (auto* sandbox = dynamic_cast<checking::Sandbox*>(current_memory_source()))
    sandbox->set_origin(buffer, std::move(origin));
  return buffer;
}

}  // namespace kiln::detail
