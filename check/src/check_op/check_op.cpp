#include "kiln/check_op.h"

#include <algorithm>

#include "checker.h"
#include "kiln/detail/dispatch.h"
#include "kiln/kernel/require.h"
#include "kiln/kernel_choice.h"
#include "kiln/random.h"
#include "src/check_scope.h"

namespace kiln {
namespace checking {
namespace {

void validate(const Op& op, const CheckOpOptions& options) {
  validate_options("check_op", options.gradient_order, options.tolerance_scale);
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

std::vector<OpSample> make_samples(Checker& checker) {
  const auto& make = checker.options.samples != nullptr ? checker.options.samples : checker.op.record().samples;
  std::vector<OpSample> samples;
  manual_seed(checker.options.seed);
  checker.survives({}, Fault::faulty_record, [&] {
    for (const Sample& sample : make != nullptr ? make() : std::vector<Sample>())
      samples.push_back({normalised(sample), static_cast<int>(samples.size())});
    require(!samples.empty(), "there is nothing to check: give the record `samples`");
  });
  checker.report.samples = static_cast<int>(samples.size());
  return samples;
}

bool gives_view(const Op& op, const Sample& sample) {
  const std::optional<Call> call = try_infer(op, sample.inputs, sample.attrs);
  return call && detail::CallAccess::is_view(*call);
}

std::vector<Device> choose_devices(Checker& checker, const std::vector<OpSample>& samples) {
  const Op& op = checker.op;
  const bool is_view = op.kernels().empty() &&
                       std::ranges::any_of(samples, [&](const OpSample& one) { return gives_view(op, one.sample); });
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

void check_on(Checker& checker, const std::vector<OpSample>& samples, const std::vector<Sample>& timed, Device device) {
  Stream::current(device).synchronize();  // an error of the caller's earlier work is not the op's
  // On the default stream, a kernel that ignores the call's gives steady results until a replay exposes it.
  const StreamScope scope{Stream(device)};
  const CheckOpReport& report = checker.report;
  const int64_t entries_before = report.gradient_entries;
  check_samples(checker, samples, device);
  const bool has_skipped = std::ranges::count(report.skipped, What::gradient, &CheckOpReport::Skipped::what) > 0;
  if (!has_skipped && report.cases > 0 && report.gradient_entries == entries_before && report.findings.empty())
    checker.add({.device = device}, {Fault::faulty_record, "it has a backward rule, but no sample has a gradient"});
  time_kernels(checker, timed, device);
}

}  // namespace
}  // namespace checking

CheckOpReport check_op(const Op& op, const CheckOpOptions& options) {
  using namespace checking;
  validate(op, options);
  const detail::CheckScope scope(/*records_tape=*/false);
  Checker checker{{{.op = op.name()}}, op, options};
  const std::vector<OpSample> samples = make_samples(checker);
  if (samples.empty()) return std::move(checker.report);
  const std::vector<Sample> timed = options.timed_samples != nullptr ? options.timed_samples() : std::vector<Sample>();
  for (const Device device : choose_devices(checker, samples)) check_on(checker, samples, timed, device);
  return std::move(checker.report);
}

CheckOpReport check_op(std::string_view name, const CheckOpOptions& options) {
  return check_op(find_op(name), options);
}

}  // namespace kiln
