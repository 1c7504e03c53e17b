#include "kiln/detail/pointer_guard.h"

#include <utility>

#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"
#include "thread_state.h"

namespace kiln::detail {

PointerGuard::PointerGuard(bool on) : was_on_(std::exchange(this_thread().guards_pointers, on)) {}

PointerGuard::~PointerGuard() { this_thread().guards_pointers = was_on_; }

void PointerGuard::check(const Tensor& tensor) {
  if (!this_thread().guards_pointers) return;
  require(tensor.is_contiguous(), "a raw pointer was taken to a tensor of shape ", tensor.shape(), " with strides ",
          tensor.strides(), ", which is not contiguous. Call contiguous() first, or make the loop an op's kernel");
  require(!tensor.requires_grad() || !is_grad_enabled(),
          "a raw pointer was taken to a tensor that requires a gradient, so a second derivative would miss a term. "
          "Make the loop an op's kernel, with a backward rule of its own");
}

}  // namespace kiln::detail
