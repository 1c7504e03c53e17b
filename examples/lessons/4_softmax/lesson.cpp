#include "harness/lesson.h"

#include <cmath>

#include "harness/flaw.h"
#include "kiln/kernel/builtin_attrs.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/factory.h"
#include "kiln/ops/random.h"
#include "kiln/ops/softmax.h"

namespace lesson {
namespace {

using namespace kiln;

constexpr int64_t simulated_rows = 8, timed_rows = 8192, classes = 16384;

Tensor logits(int64_t rows, int64_t width, DType dtype, double around = 0) {
  return randn({rows, width}, {dtype}) * 3 + around;
}

Sample softmax_of(const Tensor& x) { return {{x}, SoftmaxAttrs{1}}; }

Sample loss_of(const Tensor& x) {
  return {{x, randint(0, x.size(1), {x.size(0)})},
          CrossEntropyAttrs{{.ignore_index = 1, .reduction = Reduction::none}, 0}};
}

// The gradient takes what the forward op saved. That is f32 in a sample, so that checks do not convert it.
Sample gradient_of(const Tensor& x) {
  const auto [inputs, attrs] = loss_of(x);
  const TensorList outputs = find_op("cross_entropy").call(inputs, attrs);
  const Tensor dy = randn({x.size(0)}, {x.dtype()});
  return {{dy, inputs[1], Tensor(), x, outputs[1].to(DType::f32), outputs[2].to(DType::f32)}, attrs};
}

// Short rows, among which some targets are ignored; rows that take several turns and warps; and a masked logit.
Table table(const char* op, Sample (*make)(const Tensor&), double around) {
  const auto samples = [=] {
    const Tensor masked = tensor<double>({-HUGE_VAL, 2, 1, 0}).reshape({1, 4});
    return std::vector{make(logits(12, 3, DType::f64, around)), make(logits(2, 1061, DType::f64, around)),
                       make(masked)};
  };
  return {.op = op,
          .samples = samples,
          .simulated = [=] { return make(logits(simulated_rows, classes, DType::f32)); },
          .timed = [=] { return make(logits(timed_rows, classes, DType::f32)); }};
}

void show_large_logits(Device device) {
  TensorList inputs, exact;
  for (const double around : {0, 50, 100, -150}) {
    inputs.push_back(logits(4, 100, DType::f32, around));
    exact.push_back(softmax(inputs.back().to(DType::f64), 1));
  }
  const auto error = [&](size_t column) { return largest_error(softmax(inputs[column].to(device), 1), exact[column]); };
  show({.title = "Largest error, for logits around",
        .op = "softmax",
        .columns = {"0", "50", "100", "-150"},
        .measure = error,
        .limit = 1e-5,
        .flawed = {"1 as it is written"},
        .sound = {"2 maximum subtracted", "3 one pass for both", "4 row in registers"}});
}

}  // namespace

Lesson describe() {
  return {
      .title = "Lesson 4: softmax and cross-entropy",
      .tables = {table("softmax", softmax_of, 0), table("cross_entropy", loss_of, 1000),
                 table("cross_entropy_grad", gradient_of, 1000)},
      .hint = "A probability is exp((x - maximum) - log_sum). Targets::of gives -1 for a row that is ignored.",
      .goal =
          [](const simulator::Counts& counts) {
            return counts.barriers == 0 && counts.bytes_moved() < 11 * simulated_rows * classes
                       ? ""
                       : "it should read each logit once and write each gradient once, with no barrier";
          },
      .finale = show_large_logits,
  };
}

}  // namespace lesson
