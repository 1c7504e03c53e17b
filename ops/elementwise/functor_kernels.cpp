#include "elementwise/functor_kernels.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "kiln/detail/registry.h"

namespace kiln::detail {
namespace {

constexpr const char* precompiled_name = "elementwise";

struct Functors {
  std::mutex mutex;
  std::map<const Op*, DefinedFunctor> of_op;
};

Functors& functors() {
  static auto* const instance = new Functors;  // never destroyed, like the ops
  return *instance;
}

}  // namespace

// Either of this and add_precompiled_kernel may come first, since they run in the static initialisers of two files.
void attach_functor(const Op& op, const DefinedFunctor& functor) {
  const bool is_precompiled = std::any_of(op.kernels().begin(), op.kernels().end(), [](const Kernel& kernel) {
    return kernel.name == precompiled_name && kernel.device == DeviceType::cuda;
  });
  if (const auto kernel = nvrtc_kernel(functor.text); kernel && !is_precompiled) add_kernel(op.name(), *kernel);
  const std::lock_guard lock(functors().mutex);
  functors().of_op.emplace(&op, functor);
}

const Op& define_unlisted(OpRecord record, const DefinedFunctor& functor) {
  std::unique_ptr<Op> op = OpAccess::make();
  OpAccess::kernels(*op).assign(record.kernels.begin(), record.kernels.end());
  if (const auto kernel = nvrtc_kernel(functor.text)) OpAccess::kernels(*op).push_back(*kernel);
  OpAccess::record(*op) = std::move(record);
  const std::lock_guard lock(functors().mutex);
  functors().of_op.emplace(op.get(), functor);
  return *op.release();
}

const FunctorText* functor_of(const Op& op) {
  const std::lock_guard lock(functors().mutex);
  const auto found = functors().of_op.find(&op);
  return found != functors().of_op.end() ? &found->second.text : nullptr;
}

DefinedFunctor defined_functor(const Op& op) {
  const std::lock_guard lock(functors().mutex);
  return functors().of_op.at(&op);
}

const Kernel& add_precompiled_kernel(std::string_view op, void (*run)(const Call&)) {
  retire_kernel(op, nvrtc_kernel_name);
  return add_kernel(op, {.name = precompiled_name,
                         .device = DeviceType::cuda,
                         .strided = true,
                         .run = run,
                         .may_overlap = true,
                         .may_fuse = true});
}

}  // namespace kiln::detail
