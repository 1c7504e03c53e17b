#include <algorithm>

#include "checker.h"
#include "kiln/detail/dispatch.h"
#include "kiln/kernel/require.h"
#include "kiln/kernel_choice.h"

namespace kiln::checking {
namespace {

OpReference from_record(const Checker& checker, const Sample& sample, DType dtype, Device device) {
  const Op& op = checker.op;
  const Call call = detail::CallAccess::infer(op, stand_ins(in_dtype(sample, dtype).inputs, {}, device), sample.attrs);
  Trial trial = checker.trial_of(in_dtype(sample, dtype), device).with(sample.inputs);
  for (Trial::Input& input : trial.inputs) input.device = Device::cpu();
  trial.function = [&op, attrs = sample.attrs, count = call.outputs().size()](const TensorList& inputs) {
    TensorList outputs = op.record().reference(inputs, attrs);
    require(outputs.size() <= count, "it gives ", outputs.size(), " outputs, but the op has ", count);
    return outputs;
  };
  const KernelLog log;
  OpReference reference{{trial, run(trial).effects, "the record's reference"}};
  require(!reference.effects.empty(), "it gives no output");
  for (const Kernel& kernel : op.kernels()) {  // a reference that calls the op proves nothing about that kernel
    if (kernel.device == DeviceType::cpu && log.count(op.name(), kernel.name) > 0) reference.kernel = &kernel;
  }
  return reference;
}

/// Other kernels come before the one that the options single out, the CPU's before the GPU's, and the record's own
/// before those added to it.
std::vector<const Kernel*> by_trust(const Checker& checker, Device device) {
  std::vector<const Kernel*> kernels;
  for (const Kernel& kernel : checker.op.kernels()) {
    if (kernel.device == DeviceType::cpu || kernel.device == device.type()) kernels.push_back(&kernel);
  }
  std::ranges::stable_sort(kernels, {}, [&](const Kernel* kernel) {
    const auto is_it = [&](const Kernel& other) {
      return other.name == kernel->name && other.device == kernel->device;
    };
    return std::tuple(checker.selects(*kernel, device) && !checker.options.kernel.empty(), kernel->device,
                      std::ranges::none_of(checker.op.record().kernels, is_it));
  });
  return kernels;
}

/// Nothing if the kernel does not take the sample, or shows a fault.
std::optional<OpReference> from_kernel(const Checker& checker, const Kernel& kernel, const Sample& sample, DType dtype,
                                       Device device) {
  const std::optional<Call> call = try_infer(checker.op, stand_ins(sample.inputs, {}, device), sample.attrs);
  if (!call || !would_run(kernel, *call)) return {};
  const Trial trial = checker.trial_of(sample, device, &kernel);
  Outcome outcome = examine(trial);
  if (!outcome.flaws.empty()) return {};
  const std::string name = concat('"', kernel.name, "\" on ", device);
  return OpReference{{trial, std::move(outcome.effects), name, dtype}, &kernel};
}

}  // namespace

std::optional<OpReference> find_reference(const Checker& checker, const Sample& sample, DType dtype, Device device) {
  if (checker.op.record().reference != nullptr) return from_record(checker, sample, dtype, device);
  std::vector<DType> widest_first = {DType::f64, DType::f32};
  if (size_of(dtype) < size_of(DType::f32)) widest_first.push_back(dtype);
  std::exception_ptr failure;
  for (const Kernel* kernel : by_trust(checker, device)) {
    const Device where = kernel->device == DeviceType::cpu ? Device::cpu() : device;
    for (const DType wide : widest_first) {
      try {
        if (auto reference = from_kernel(checker, *kernel, in_dtype(sample, wide), wide, where)) return reference;
      } catch (const Error&) {
        failure = std::current_exception();
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
  return {};
}

}  // namespace kiln::checking
