#include <algorithm>

#include "checker.h"
#include "kiln/detail/dispatch.h"
#include "kiln/kernel/require.h"
#include "kiln/kernel_choice.h"

namespace kiln::op_check {
namespace {

using detail::CallAccess;

Reference from_record(const Op& op, const Sample& sample, DType dtype, Device device) {
  const Call call = CallAccess::infer(op, stand_ins(in_dtype(sample, dtype).inputs, {}, device), sample.attrs);
  const TensorList inputs = copies_on(Device::cpu(), sample.inputs);
  const KernelLog log;
  const TensorList outputs = op.record().reference(inputs, sample.attrs);
  require(outputs.size() <= call.outputs().size(), "it gives ", outputs.size(), " outputs, but the op has ",
          call.outputs().size());
  Reference reference{effects_of(call, outputs, inputs), nullptr, DType::f64, "the record's reference"};
  require(std::ranges::any_of(outputs, &Tensor::defined) || CallAccess::writes_inputs(call), "it gives no output");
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
std::optional<Effects> from_kernel(const Op& op, const Kernel& kernel, const Sample& sample, Device device,
                                   bool guarded) {
  const std::optional<Call> call = try_infer(op, stand_ins(sample.inputs, {}, device), sample.attrs);
  if (!call || !would_run(kernel, *call)) return {};
  if (!guarded) return run_forced(op, kernel, copies_on(device, sample.inputs), sample.attrs);
  Outcome outcome = GuardedCall(*call, kernel, sample.inputs).examine();
  return outcome.flaw ? std::nullopt : std::optional(std::move(outcome.effects));
}

}  // namespace

std::optional<Reference> find_reference(const Checker& checker, const Sample& sample, DType dtype, Device device,
                                        bool guarded) {
  if (checker.op.record().reference != nullptr) return from_record(checker.op, sample, dtype, device);
  std::vector<DType> widest_first = {DType::f64, DType::f32};
  if (size_of(dtype) < size_of(DType::f32)) widest_first.push_back(dtype);
  std::exception_ptr failure;
  for (const Kernel* kernel : by_trust(checker, device)) {
    const Device where = kernel->device == DeviceType::cpu ? Device::cpu() : device;
    if (!guarded && checker.is_faulty(kernel, where)) continue;
    for (const DType wide : widest_first) {
      try {
        if (auto effects = from_kernel(checker.op, *kernel, in_dtype(sample, wide), where, guarded))
          return Reference{std::move(*effects), kernel, wide, detail::concat('"', kernel->name, "\" on ", where)};
      } catch (const Error&) {
        failure = std::current_exception();
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
  return {};
}

}  // namespace kiln::op_check
