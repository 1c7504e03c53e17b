#include "harness/lesson.h"

#include <set>

#include "harness/flaw.h"
#include "harness/registry.h"
#include "kiln/kernel/builtin_attrs.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/random.h"

namespace lesson {
namespace {

using namespace kiln;

constexpr int64_t simulated_rows = 1 << 15, timed_rows = 1 << 24, nothing_ignored = -100;

Sample batch(int64_t rows, int64_t classes, DType dtype, const NllLossAttrs& attrs) {
  return {{-rand({rows, classes}, {dtype}), randint(0, classes, {rows})}, attrs};
}

// Part of a warp; more than one stride of the simulator's grid, with ignored targets; and all ignored.
std::vector<Sample> samples() {
  std::vector<Sample> all;
  for (const Reduction how : {Reduction::sum, Reduction::mean}) {
    all.push_back(batch(5, 7, DType::f64, {nothing_ignored, how}));
    all.push_back(batch(4133, 3, DType::f64, {1, how}));
    all.push_back(batch(3, 1, DType::f64, {0, how}));
  }
  return all;
}

// With two classes nearly every byte that is fetched is wanted, so the time shows the cost of the sum.
Table table(Reduction how, std::vector<Sample> (*checked)() = nullptr) {
  const auto call = [how](int64_t rows) { return batch(rows, 2, DType::f32, {nothing_ignored, how}); };
  return {.op = "nll_loss",
          .samples = checked,
          .simulated = [=] { return call(simulated_rows); },
          .timed = [=] { return call(timed_rows); }};
}

void show_changing_sums(Device device) {
  const TensorList inputs = batch(device.is_cuda() ? 1 << 22 : 1 << 12, 2, DType::f32, {}).inputs;
  const Tensor log_probs = inputs[0].to(device), targets = inputs[1].to(device);
  const auto different_sums = [&](size_t /*column*/) {
    std::set<float> sums;
    for (unsigned run = 0; run < 20; ++run) {
      simulation().block_order = run;  // a GPU varies the order by itself
      sums.insert(nll_loss(log_probs, targets, {.reduction = Reduction::sum}).item<float>());
    }
    simulation() = {};
    return static_cast<double>(sums.size());
  };
  show({.title = "Different results from 20 runs on one input",
        .op = "nll_loss",
        .columns = {"results"},
        .measure = different_sums,
        .limit = 1,
        .flawed = {"1 an atomic for each row", "2 shared-memory tree", "3 warp shuffles", "4 registers first"},
        .sound = {"5 fixed order"}});
}

}  // namespace

Lesson describe() {
  return {
      .title = "Lesson 3: NLL loss",
      .tables = {table(Reduction::sum, samples), table(Reduction::mean)},
      .hint = "Step 5 has both launches. Here there are two sums to carry: the losses, and the targets that count.",
      .goal =
          [](const simulator::Counts& counts) {
            return counts.atomics == 0 && counts.shuffles > 0 && counts.barriers <= 4 * counts.blocks
                       ? ""
                       : "a block should add up by shuffles, with at most four barriers, and use no atomics";
          },
      .finale = show_changing_sums,
  };
}

}  // namespace lesson
