#include "harness/lesson.h"

#include "harness/flaw.h"
#include "kiln/detail/op_attrs.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/random.h"

namespace lesson {
namespace {

using namespace kiln;

constexpr int64_t simulated_rows = 64, timed_rows = 32768, width = 1024;

/// Layer norm is centred, and is asked for all three gradients. RMS norm is asked for dx alone.
Sample gradient(int64_t rows, int64_t n, DType dtype, bool is_centered, double around = 0.5) {
  return {{randn({rows, n}, {dtype}) + around, randn({n}, {dtype}), randn({rows, n}, {dtype})},
          detail::RowNormAttrs{.rank = 1, .eps = 1e-3, .is_centered = is_centered, .wants_parameters = is_centered}};
}

// Rows shorter than a warp, in more than one block of bands; and rows that end within a turn.
Table table(const char* op, bool is_centered) {
  const auto samples = [=] {
    return std::vector{gradient(67, 13, DType::f64, is_centered), gradient(3, 1001, DType::f64, is_centered)};
  };
  return {.op = op,
          .samples = samples,
          .simulated = [=] { return gradient(simulated_rows, width, DType::f32, is_centered); },
          .timed = [=] { return gradient(timed_rows, width, DType::f32, is_centered); }};
}

void show_large_means(Device device) {
  const Op& op = find_op("layer_norm_grad");
  std::vector<Sample> samples;
  TensorList exact;
  for (const double around : {0, 10, 100, 1000}) {
    Sample sample = gradient(4, 256, DType::f32, true, around);
    TensorList wide;
    for (Tensor& input : sample.inputs) {
      wide.push_back(input.to(DType::f64));
      input = input.to(device);
    }
    exact.push_back(op.call(wide, sample.attrs)[0]);
    samples.push_back(std::move(sample));
  }
  const auto error = [&](size_t column) {
    return largest_error(op.call(samples[column].inputs, samples[column].attrs)[0], exact[column]);
  };
  show({.title = "Largest error of dx, for rows around",
        .op = op.name(),
        .columns = {"0", "10", "100", "1000"},
        .measure = error,
        .limit = 1e-3,
        .flawed = {"2 all sums in one pass"},
        .sound = {"1 a pass for each sum", "3 row in registers", "4 columns on the way"}});
}

std::string goal(const simulator::Counts& counts) {
  const bool is_once =
      counts.bytes_moved() <= 4 * 4 * simulated_rows * width;  // x, dy, dx, and the weight for each row
  return is_once ? "" : "it should read x, dy and the weight once for each row, and keep them in registers";
}

}  // namespace

Lesson describe() {
  return {.title = "Lesson 11: layer norm's backward pass",
          .tables = {table("layer_norm_grad", true), table("rms_norm_grad", false)},
          .hint = "No mean is subtracted, so one of dx's three terms is gone. Which of them came from the mean?",
          .goal = goal,
          .finale = show_large_means};
}

}  // namespace lesson
