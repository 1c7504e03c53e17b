#include "kiln/hooks.h"

#include <algorithm>
#include <atomic>

#include "kiln/detail/grad_hooks.h"
#include "kiln/detail/tape_entry.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"

namespace kiln {

HookHandle register_hook(const Tensor& tensor, GradHook hook) {
  static constinit std::atomic<uint64_t> hooks_made = 0;
  require_in("register_hook", tensor.defined(), "the tensor is undefined");
  require_in("register_hook", tensor.requires_grad(), "the tensor ", tensor.shape(),
             " does not require a gradient, so the hook would never run");
  require_in("register_hook", hook != nullptr, "the hook is an empty function");
  // A fixed step's plan must expect the hooks that the step found, not those that it added.
  if (detail::Tracer* tracer = detail::fixed_tracer()) tracer->observe(tensor);

  detail::TensorImpl& impl = detail::impl_of(tensor);
  std::shared_ptr<detail::GradHooks>& hooks = tensor.is_leaf() ? impl.hooks : impl.entry->hook_slot(impl.output_index);
  if (hooks == nullptr) hooks = std::make_shared<detail::GradHooks>();
  HookHandle handle;
  handle.hooks_ = hooks;
  handle.id_ = ++hooks_made;
  hooks->list.push_back({handle.id_, std::make_shared<GradHook>(std::move(hook))});
  return handle;
}

void HookHandle::remove() const {
  const std::shared_ptr<detail::GradHooks> hooks = hooks_.lock();
  if (hooks == nullptr) return;
  const auto found = std::ranges::find(hooks->list, id_, &detail::GradHooks::Hook::id);
  if (found == hooks->list.end()) return;
  // Freed last, since what it captured may own this handle, or remove another hook as it goes.
  const std::shared_ptr<GradHook> removed = found->function;
  hooks->list.erase(found);
}

const detail::GradHooks* detail::hooks_of(const TensorImpl& tensor) {
  return tensor.entry == nullptr ? tensor.hooks.get() : tensor.entry->hooks(tensor.output_index);
}

std::vector<uint64_t> detail::hook_ids(const TensorImpl& tensor) {
  std::vector<uint64_t> ids;
  if (const GradHooks* hooks = hooks_of(tensor)) {
    for (const GradHooks::Hook& hook : hooks->list) ids.push_back(hook.id);
  }
  return ids;
}

Tensor detail::run_hooks(const GradHooks* hooks, Tensor gradient) {
  if (hooks == nullptr || !gradient.defined()) return gradient;
  const std::vector<GradHooks::Hook> list = hooks->list;  // a hook may add or remove hooks
  for (size_t i = 0; i < list.size(); ++i) {
    const uint64_t version = storage_of(gradient).version();
    Tensor replacement = (*list[i].function)(gradient);
    require_in("register_hook", storage_of(gradient).version() == version, "hook ", i, " wrote into the gradient ",
               gradient.shape(), ", which other gradients may share. Return a new tensor instead");
    if (!replacement.defined()) continue;
    require_in("register_hook",
               replacement.shape() == gradient.shape() && replacement.dtype() == gradient.dtype() &&
                   replacement.device() == gradient.device(),
               "hook ", i, " returned ", replacement.dtype(), ' ', replacement.shape(), " on ", replacement.device(),
               " for a gradient that is ", gradient.dtype(), ' ', gradient.shape(), " on ", gradient.device());
    gradient = std::move(replacement);
  }
  return gradient;
}

}  // namespace kiln
