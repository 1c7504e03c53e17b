#include "harness/flaw.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "kiln/kernel/require.h"
#include "kiln/kernel_choice.h"

namespace lesson {
namespace {

void show_row(const Flaw& flaw, const std::string& label, bool should_fail) {
  bool fails = false;
  std::printf("  %-28s", label.c_str());
  for (size_t column = 0; column < flaw.columns.size(); ++column) {
    const double value = flaw.measure(column);
    const bool is_right = value <= flaw.limit;
    std::printf("%10.2g %c", std::abs(value), is_right ? ' ' : '!');
    fails |= !is_right;
  }
  std::printf("\n");
  kiln::require_in(flaw.op, fails == should_fail, '"', label, "\" should ", should_fail ? "exceed" : "stay within",
                   " the limit of ", flaw.limit, ", but does not");
}

}  // namespace

void show(const Flaw& flaw) {
  std::printf("\n%s (! is not within %g)\n  %-28s", flaw.title.c_str(), flaw.limit, "step");
  for (const std::string& column : flaw.columns) std::printf("%10s  ", column.c_str());
  std::printf("\n");
  for (const auto* steps : {&flaw.flawed, &flaw.sound}) {
    for (const std::string& step : *steps) {
      const kiln::ForceKernel force(flaw.op, step);
      show_row(flaw, step, steps == &flaw.flawed);
    }
  }
  show_row(flaw, "kiln's own", false);
}

double largest_error(const kiln::Tensor& actual, const kiln::Tensor& exact) {
  const auto values = actual.to(kiln::Device::cpu()).to(kiln::DType::f64).to_vector<double>();
  const auto wanted = exact.to_vector<double>();
  double largest = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const double error = std::abs(values.at(i) - wanted[i]);
    if (std::isnan(error)) return error;
    largest = std::max(largest, error);
  }
  return largest;
}

}  // namespace lesson
