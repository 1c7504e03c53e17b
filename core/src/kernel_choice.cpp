#include "kiln/kernel_choice.h"

#include <algorithm>

#include "kiln/detail/dispatch.h"
#include "kiln/detail/observer.h"
#include "kiln/kernel/require.h"
#include "thread_state.h"

namespace kiln {
namespace {

class Logger final : public detail::LaunchObserver {
 public:
  explicit Logger(std::vector<KernelLog::Entry>& entries) : LaunchObserver(Interest::names), entries_(entries) {}

  void observe(const detail::Launch& launch, const std::function<void()>& run) override {
    run();
    entries_.push_back({launch.call.op().name(), detail::CallAccess::kernel(launch.call).name, launch.call.device()});
  }

 private:
  std::vector<KernelLog::Entry>& entries_;
};

bool accepts(const Kernel& kernel, const Call& call) { return kernel.accepts == nullptr || kernel.accepts(call); }

const Kernel* forced_kernel(const detail::ThreadState& thread, const Call& call) {
  const detail::ForcedKernels* const forced = thread.forced.get();
  if (forced == nullptr || thread.is_observing) return nullptr;
  for (auto entry = forced->rbegin(); entry != forced->rend(); ++entry) {
    if (entry->first != &call.op()) continue;
    for (const Kernel& kernel : call.op().kernels()) {
      if (kernel.name == entry->second && kernel.device == call.device().type()) return &kernel;
    }
  }
  return nullptr;
}

}  // namespace

std::string detail::describe_inputs(const Call& call) {
  std::string text;
  for (const Tensor& input : call.inputs()) {
    if (input.defined()) text += concat(text.empty() ? "" : ", ", input.dtype(), ' ', input.shape());
  }
  return text;
}

const Kernel& detail::choose_kernel(const Call& call) { return choose_kernel(this_thread(), call); }

const Kernel& detail::choose_kernel(const ThreadState& thread, const Call& call) {
  if (const Kernel* kernel = forced_kernel(thread, call)) {
    if (!accepts(*kernel, call))
      fail("the forced kernel \"", kernel->name, "\" does not accept ", describe_inputs(call), " on ", call.device());
    return *kernel;
  }
  const auto on_device = [&](const Kernel& kernel) { return kernel.device == call.device().type(); };
  // `suits` comes first because it is cheap, while `accepts` may have to ask a library for a plan.
  for (const bool must_suit : {true, false}) {
    for (const Kernel& kernel : call.op().kernels()) {
      if (!on_device(kernel) || (must_suit && kernel.suits != nullptr && !kernel.suits(call))) continue;
      if (accepts(kernel, call)) return kernel;
    }
  }
  require(std::any_of(call.op().kernels().begin(), call.op().kernels().end(), on_device), "has no kernel for ",
          call.device());
  fail("has no kernel that accepts ", describe_inputs(call), " on ", call.device());
}

const detail::ForcedKernels& detail::forced_kernels() {
  static const auto* const none = new ForcedKernels;
  const ForcedKernels* const forced = this_thread().forced.get();
  return forced != nullptr ? *forced : *none;
}

ForceKernel::ForceKernel(std::string_view op, std::string_view kernel) {
  const Op& found = find_op(op);
  std::string names;
  for (const Kernel& candidate : found.kernels()) {
    if (candidate.name == kernel) {
      detail::this_thread().forced.push({&found, candidate.name});
      return;
    }
    names += detail::concat(names.empty() ? "" : ", ", candidate.name,
                            candidate.device == DeviceType::cpu ? " (cpu)" : " (cuda)");
  }
  fail(op, ": has no kernel named \"", kernel, "\"; it has ", names.empty() ? "none" : names);
}

ForceKernel::~ForceKernel() { detail::this_thread().forced.pop(); }

KernelLog::KernelLog() : observer_(std::make_unique<Logger>(entries_)) {}

KernelLog::~KernelLog() = default;

int KernelLog::count(std::string_view op, std::string_view kernel) const {
  const auto matches = [&](const Entry& entry) { return entry.op == op && (kernel.empty() || entry.kernel == kernel); };
  return static_cast<int>(std::count_if(entries_.begin(), entries_.end(), matches));
}

}  // namespace kiln
