#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#include "kiln/tensor.h"

namespace kiln {

/// Takes a gradient, which it must not write to, and returns another of the same shape, dtype and device to use
/// instead, or an undefined tensor to leave it.
using GradHook = std::function<Tensor(const Tensor&)>;

/// The way to remove a hook. Dropping the handle leaves the hook in place, and it keeps no tensor alive.
class HookHandle {
 public:
  /// A handle of no hook.
  HookHandle() = default;

  /// Removes the hook, and frees what it captured. Does nothing if it is gone already.
  void remove() const;

 private:
  friend HookHandle register_hook(const Tensor& tensor, GradHook hook);

  std::weak_ptr<detail::GradHooks> hooks_;
  uint64_t id_ = 0;
};

/// Calls `hook` once in each `backward` or `grad` that finds this tensor's gradient, as soon as that is complete; for
/// a leaf, before it is added to `grad()`. Hooks run in the order of registration, each on the last one's result.
///
/// If the pass is inside a compiled step, the hook is part of that step, and so cannot read the gradient's values.
HookHandle register_hook(const Tensor& tensor, GradHook hook);

/// The same for a hook that only looks, and returns nothing.
template <class Hook, class = std::enable_if_t<std::is_void_v<std::invoke_result_t<Hook&, const Tensor&>>>>
HookHandle register_hook(const Tensor& tensor, Hook hook) {
  return register_hook(tensor, GradHook([look = std::move(hook)](const Tensor& gradient) mutable {
                         look(gradient);
                         return Tensor();
                       }));
}

}  // namespace kiln
