#include "kiln/check_op.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "checker.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"
#include "kiln/kernel_choice.h"
#include "kiln/random.h"
#include "src/check_scope.h"

namespace kiln {
namespace op_check {
namespace {

using detail::concat;

void validate(const Op& op, const CheckOpOptions& options) {
  detail::forbid_in_trace("check_op");
  require_in("check_op", options.gradient_order >= 0 && options.gradient_order <= 2, "gradient_order is ",
             options.gradient_order, " but must be 0, 1 or 2");
  require_in("check_op", options.tolerance_scale > 0 && std::isfinite(options.tolerance_scale), "tolerance_scale is ",
             options.tolerance_scale, " but must be positive and finite");
  for (const DType dtype : options.dtypes)
    require_in("check_op", is_floating(dtype), "dtypes must be floating, but one is ", dtype);
  if (!options.kernel.empty()) const ForceKernel throws_if_unknown(op.name(), options.kernel);
}

/// On the CPU. Floating inputs beside one of f64 keep their dtype, as saved statistics must; others are widened.
Sample normalised(Sample sample) {
  const bool widens = !has_f64_input(sample);
  for (Tensor& input : sample.inputs) {
    if (!input.defined()) continue;
    input = input.detach().to(Device::cpu());
    if (widens && is_floating(input.dtype())) input = input.to(DType::f64);
  }
  return sample;
}

/// Dimensions of one size mostly have to agree, so for each size there is a copy in which all of those are 0.
std::vector<Sample> emptied(const Sample& sample) {
  std::set<int64_t> sizes;
  for (const Tensor& input : sample.inputs) {
    if (input.defined()) sizes.insert(input.shape().begin(), input.shape().end());
  }
  if (sizes.contains(0)) return {};
  std::vector<Sample> copies;
  for (const int64_t size : sizes) {
    for (Tensor& input : copies.emplace_back(sample).inputs) {
      if (!input.defined()) continue;
      Shape shape = input.shape();
      std::replace(shape.begin(), shape.end(), size, int64_t{0});
      if (shape != input.shape()) input = empty(shape, input.options());
    }
  }
  return copies;
}

std::vector<Trial> make_trials(Checker& checker) {
  const auto& make = checker.options.samples != nullptr ? checker.options.samples : checker.op.record().samples;
  std::vector<Trial> trials;
  manual_seed(checker.options.seed);
  checker.passes({}, Fault::faulty_record, [&]() -> std::optional<Flaw> {
    for (const Sample& sample : make != nullptr ? make() : std::vector<Sample>())
      trials.push_back({normalised(sample), static_cast<int>(trials.size())});
    if (trials.empty()) return Flaw{Fault::faulty_record, "there is nothing to check: give the record `samples`"};
    return {};
  });
  checker.report.samples = static_cast<int>(trials.size());
  for (int i = 0; i < checker.report.samples; ++i) {
    for (Sample& sample : emptied(trials[i].sample)) trials.push_back({std::move(sample), i, true});
  }
  return trials;
}

bool gives_view(const Op& op, const Trial& trial) {
  const std::optional<Call> call = try_infer(op, trial.sample.inputs, trial.sample.attrs);
  return call && detail::CallAccess::is_view(*call);
}

std::vector<Device> choose_devices(Checker& checker, const std::vector<Trial>& trials) {
  const Op& op = checker.op;
  const bool is_view =
      op.kernels().empty() && std::ranges::any_of(trials, [&](const Trial& trial) { return gives_view(op, trial); });
  const auto has_kernel = [&](Device device) {
    return is_view || std::ranges::any_of(op.kernels(), [&](const Kernel& k) { return checker.selects(k, device); });
  };
  const std::string kernel =
      checker.options.kernel.empty() ? "kernel" : concat("kernel \"", checker.options.kernel, '"');
  if (const std::optional<Device> asked = checker.options.device) {
    if (has_kernel(*asked)) return {*asked};
    checker.add({.device = asked}, {Fault::faulty_record, concat("it has no ", kernel, " for ", *asked)});
    return {};
  }
  if (!is_view && op.kernels().empty()) {
    checker.add({}, {Fault::faulty_record, "it has no kernel"});
    return {};
  }
  std::vector<Device> devices = {Device::cpu()};
  if (cuda_device_count() > 0) {
    devices.push_back(Device::cuda());
  } else {
    checker.skip(What::device, "cuda: there is no GPU");
  }
  std::erase_if(devices, [&](Device device) {
    if (!has_kernel(device)) checker.skip(What::device, concat(device, ": the op has no ", kernel, " for it"));
    return !has_kernel(device);
  });
  return devices;
}

void check_on(Checker& checker, std::vector<Trial>& trials, const std::vector<Sample>& timed, Device device) {
  Stream::current(device).synchronize();  // an error of the caller's earlier work is not the op's
  // On the default stream, a kernel that ignores the call's gives steady results until a replay exposes it.
  const StreamScope scope{Stream(device)};
  check_kernels(checker, trials, device);
  const auto ran_empty = [](const Trial& trial) { return trial.is_derived && !trial.dtypes.empty(); };
  checker.report.empty_samples =
      std::max(checker.report.empty_samples, static_cast<int>(std::ranges::count_if(trials, ran_empty)));
  check_gradients(checker, trials, device);
  time_kernels(checker, timed, device);
}

}  // namespace
}  // namespace op_check

CheckOpReport check_op(const Op& op, const CheckOpOptions& options) {
  using namespace op_check;
  validate(op, options);
  const detail::CheckScope scope(/*records_tape=*/false);
  Checker checker{op, options, {.op = op.name()}};
  std::vector<Trial> trials = make_trials(checker);
  if (trials.empty()) return std::move(checker.report);
  const std::vector<Sample> timed = options.timed_samples != nullptr ? options.timed_samples() : std::vector<Sample>();
  for (const Device device : choose_devices(checker, trials)) check_on(checker, trials, timed, device);
  return std::move(checker.report);
}

CheckOpReport check_op(std::string_view name, const CheckOpOptions& options) {
  return check_op(find_op(name), options);
}

}  // namespace kiln
