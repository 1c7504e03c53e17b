#include "harness/checks.h"

#include <algorithm>

#include "harness/registry.h"
#include "kiln/check_op.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/math.h"
#include "kiln/ops/reduce.h"

namespace lesson {
namespace {

using namespace kiln;

std::vector<Sample> samples_of(const Lesson& lesson, const char* op) {
  std::vector<Sample> samples;
  for (const Table& table : lesson.tables) {
    if (table.op != op || !table.samples) continue;
    for (Sample& sample : table.samples()) samples.push_back(std::move(sample));
  }
  return samples.empty() ? find_op(op).record().samples() : samples;
}

/// `check_op` stops at results that do not repeat, before it has compared them with anything.
void compare_with_shipped(const Lesson& lesson, const Step& step) {
  for (Sample sample : samples_of(lesson, step.op)) {
    for (Tensor& input : sample.inputs) {
      if (input.defined() && input.dtype() == DType::f64) input = input.to(step.dtype);
    }
    sample = on_device(std::move(sample));
    if (const auto result = run_step(step, sample))
      require_close(step, difference(*result, find_op(step.op).call(sample.inputs, sample.attrs).at(0)));
  }
}

}  // namespace

std::string check_step(const Lesson& lesson, const Step& step) {
  using Fault = CheckOpReport::Fault;
  CheckOpReport report = check_op(step.op, {.device = device(),
                                            .kernel = step.name,
                                            .dtypes = {step.dtype},
                                            .samples = [&] { return samples_of(lesson, step.op); },
                                            .tolerance_scale = step.tolerance_scale,
                                            .harder_samples = false});
  if (std::string fault = take_fault(); !fault.empty()) return fault;
  if (!step.repeatable && device().is_cuda()) {
    // Bits that change by chance can also look as if they depended on the poison that the checks spread.
    std::erase_if(report.findings, [](const CheckOpReport::Finding& finding) {
      return finding.fault == Fault::not_repeatable || finding.fault == Fault::reads_uninitialized ||
             finding.fault == Fault::reads_outside;
    });
    if (report.findings.empty()) compare_with_shipped(lesson, step);
  }
  std::string text;
  for (const CheckOpReport::Finding& finding : report.findings)
    text += (text.empty() ? "" : "\n") + std::string(to_string(finding.fault)) + ": " + finding.message;
  return text;
}

double difference(const Tensor& found, const Tensor& wanted) {
  if (wanted.numel() == 0) return 0;
  const auto largest = [](const Tensor& x) { return amax(abs(x)).to(DType::f64).item<double>(); };
  const Tensor a = found.to(DType::f32), b = wanted.to(DType::f32);
  return largest(a - b) / std::max(largest(b), 1e-30);
}

void require_close(const Step& step, double difference) {
  const double limit = (size_of(step.dtype) == 2 ? 2e-2 : 1e-3) * step.tolerance_scale;
  require(difference <= limit, "its result differs from the shipped kernel's by ", difference,
          " of the largest value, where ", limit, " is allowed");
}

Sample on_device(Sample sample) {
  for (Tensor& input : sample.inputs) {
    if (input.defined()) input = input.to(device());
  }
  return sample;
}

}  // namespace lesson
