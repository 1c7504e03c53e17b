#include "harness/lesson.h"

#include "../../../ops/cumsum/segments.h"
#include "10_scan/lines.h"
#include "harness/flaw.h"
#include "kiln/autograd.h"
#include "kiln/ops.h"

namespace lesson {
namespace {

using namespace kiln;

constexpr int64_t simulated_rows = 8, simulated_length = 4096, timed_rows = 32, timed_length = 1 << 20;

// The terms are small, so that the sums of a long row stay near 1, as the checks' tolerances expect.
Sample sums(int64_t rows, int64_t n, DType dtype, bool reverse) {
  return {{rand({rows, n}, {dtype}) / 256}, scan::Attributes{1, reverse}};
}

Sample fading_sums(int64_t rows, int64_t n, DType dtype, bool reverse) {
  return {{1 - rand({rows, n}, {dtype}) / 4, randn({rows, n}, {dtype})}, scan::Attributes{1, reverse}};
}

// Less than a warp, and then several parts, of which the last ends within a tile.
Table table(const char* op, Sample (*make)(int64_t, int64_t, DType, bool), bool reverse) {
  const auto samples = [=] { return std::vector{make(3, 5, DType::f64, reverse), make(2, 1301, DType::f64, reverse)}; };
  return {.op = op,
          .samples = samples,
          .simulated = [=] { return make(simulated_rows, simulated_length, DType::f32, reverse); },
          .timed = [=] { return make(timed_rows, timed_length, DType::f32, reverse); }};
}

// The loss weighs each running sum a little less than the one before, as discounted rewards do.
void show_lost_digits(Device device) {
  constexpr int64_t n = 2000;
  const Tensor dy = exp(arange(n, {DType::f64}) * -0.01).unsqueeze(0).to(DType::f32);
  const Tensor x = zeros({1, n}, {DType::f64}).requires_grad_();
  const Tensor exact = grad(cumsum(x, 1), {x}, {.grad_outputs = {dy.to(DType::f64)}})[0];
  const std::vector<int64_t> places = {0, 500, 1000, 1800};
  const auto error = [&](size_t column) {
    const Tensor dx = find_op("cumsum")({dy.to(device)}, scan::Attributes{1, true});
    const Tensor wanted = exact[0][places[column]];
    return largest_error(dx[0][places[column]], wanted) / wanted.item<double>();
  };
  show({.title = "Relative error of the gradient of a fading loss, at element",
        .op = "cumsum",
        .columns = {"0", "500", "1000", "1800"},
        .measure = error,
        .limit = 1e-4,
        .flawed = {"5 from the total"},
        .sound = {"6 from the end"}});
}

std::string goal(const simulator::Counts& counts) {
  constexpr int64_t tiles = simulated_rows * simulated_length / 32;
  if (counts.loads.requests > 2 * tiles || counts.bytes_moved() > 3 * 128 * tiles)
    return "the lanes should load neighbouring elements, and each of a and b once";
  return counts.shuffles <= 12 * tiles ? "" : "five rounds of doubling need no more than 12 shuffles for 32 elements";
}

}  // namespace

bool scans_rows(const Call& call) {
  const Tensor& x = call.input(0);
  return x.rank() == 2 && call.attrs<scan::Attributes>().dim == 1 && x.numel() > 0 && x.numel() <= 1 << 30 &&
         x.size(0) <= 65535;
}

bool is_reversed(const Call& call) { return call.attrs<scan::Attributes>().reverse; }

Lesson describe() {
  return {.title = "Lesson 10: a scan and its gradient",
          .tables = {table("cumsum", sums, false), table("cumsum", sums, true), table("recurrence", fading_sums, false),
                     table("recurrence", fading_sums, true)},
          .hint = "Put the first map's result into the second, and collect the terms. Lanes past the end hold {1, 0}.",
          .goal = goal,
          .finale = show_lost_digits};
}

}  // namespace lesson
