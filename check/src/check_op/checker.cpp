#include "checker.h"

#include <algorithm>

#include "kiln/detail/dispatch.h"
#include "kiln/detail/gpu.h"
#include "kiln/kernel_choice.h"

namespace kiln::checking {

using detail::CallAccess;

bool has_f64_input(const Sample& sample) {
  return std::ranges::any_of(sample.inputs, [](const Tensor& x) { return x.defined() && x.dtype() == DType::f64; });
}

Sample in_dtype(const Sample& sample, DType dtype) {
  const auto narrowed = [&](const Tensor& x) { return x.dtype() == DType::f64 ? x.to(dtype) : x; };
  return {mapped(sample.inputs, narrowed), sample.attrs};
}

Sample rounded(const Sample& sample, DType dtype) {
  const auto round_trip = [&](const Tensor& x) { return x.dtype() == DType::f64 ? x.to(dtype).to(DType::f64) : x; };
  return {mapped(sample.inputs, round_trip), sample.attrs};
}

std::optional<Call> try_infer(const Op& op, const TensorList& inputs, const Attrs& attrs) {
  try {
    return CallAccess::infer(op, inputs, attrs);
  } catch (const Error&) {
    return {};
  }
}

bool has_work(const Call& call) {
  if (CallAccess::is_view(call)) return false;
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    if (call.writes(i) && call.input(i).numel() > 0) return true;
  }
  return std::ranges::any_of(call.outputs(), &Tensor::numel);
}

bool would_run(const Kernel& kernel, const Call& call) {
  if (kernel.device != call.device().type() || !has_work(call)) return false;
  const detail::gpu::DeviceScope scope(call.device());
  return kernel.accepts == nullptr || kernel.accepts(call);
}

bool Checker::selects(const Kernel& kernel, Device device) const {
  return kernel.device == device.type() && (options.kernel.empty() || kernel.name == options.kernel);
}

bool Checker::is_faulty(const Kernel& kernel, Device device) const {
  return std::ranges::any_of(report.findings, [&](const CheckOpReport::Finding& finding) {
    if (finding.fault == Fault::unreached_kernel || finding.fault == Fault::wrong_replay) return false;
    return finding.device == device && finding.kernel == kernel.name;
  });
}

Site Checker::site_of(const OpSample& sample, DType dtype, Device device, const Kernel* kernel) const {
  return {kernel != nullptr ? kernel->name : "", device,
          has_f64_input(sample.sample) ? std::optional(dtype) : std::nullopt, sample.index,
          describe_sample(in_dtype(sample.sample, dtype).inputs, sample.derived != nullptr ? sample.derived->how : "")};
}

Trial Checker::trial_of(const Sample& sample, Device device, const Kernel* kernel) const {
  const Call call = CallAccess::infer(op, stand_ins(sample.inputs, {}, device), sample.attrs);
  const auto function = [&op = op, kernel, attrs = sample.attrs](const TensorList& inputs) {
    std::optional<ForceKernel> force;
    if (kernel != nullptr) force.emplace(op.name(), kernel->name);
    return op.call(inputs, attrs);
  };
  Trial trial{.function = function, .inputs = {}, .output_names = op.record().output_names, .seed = options.seed};
  for (size_t i = 0; i < sample.inputs.size(); ++i)
    trial.inputs.push_back(
        {sample.inputs[i], device, name_in(op.record().input_names, "input", i), false, call.writes(i)});
  return trial;
}

bool Checker::survives(const Site& site, Fault if_thrown, const std::function<void()>& body) {
  const std::optional<std::string> error = error_from(site, body);
  if (error) add(site, flaw_from(*error, if_thrown));
  return !error;
}

Flaw Checker::flaw_from(const std::string& error, Fault fault) {
  if (error.find("this tensor has no values") != std::string::npos) {  // a stand-in was read
    return {Fault::wrong_replay,
            "`infer`, `accepts` or `scratch` reads a tensor's values, which a trace does not have"};
  }
  if (fault != Fault::kernel_threw) return {fault, error};
  return {fault, error + "\nwhat a kernel cannot do, `infer` or its `accepts` should refuse"};
}

}  // namespace kiln::checking
