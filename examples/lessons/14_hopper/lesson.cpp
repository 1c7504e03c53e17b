#include "harness/lesson.h"

#include <kiln/kiln.h>

#include <iostream>

#include "harness/registry.h"

namespace lesson {
namespace {

using namespace kiln;

struct Sizes {
  int64_t m, n, k;
};

constexpr Sizes simulated_sizes = {64, 64, 128}, timed_sizes = {4096, 4096, 4096};

Sample operands(std::string_view op, Sizes s, DType dtype) {
  return {{randn({s.m, s.k}, {dtype}), randn(op == "linear" ? Shape{s.n, s.k} : Shape{s.k, s.n}, {dtype})}};
}

// Several ragged tiles down, across and along k. A GPU also gets more tiles than blocks, and more steps than stages.
Table table_of(const char* op) {
  const auto samples = [op] {
    std::vector<Sample> all = {operands(op, {66, 8, 8}, DType::f64), operands(op, {3, 72, 72}, DType::f64)};
    if (!build().is_simulated) all.push_back(operands(op, {8600, 264, 328}, DType::f64));
    return all;
  };
  return {.op = op,
          .samples = samples,
          .simulated = [op] { return operands(op, simulated_sizes, DType::f16); },
          .timed = [op] { return operands(op, timed_sizes, DType::f16); },
          .rivals = {{"cuBLAS", "cublas"}},
          .is_built_in = false};
}

std::string goal(const simulator::Counts& counts) {
  const auto [m, n, k] = simulated_sizes;
  if (counts.loads.sectors * 32 > 2 * (m + n) * k) return "each box should be copied once, along its rows";
  return counts.shared_stores.conflicts == 0 ? ""
                                             : "the copies meet in banks: leave the transposing to the instruction";
}

/// The shipped kernel runs only in a compiled step, where `explain` names it and times it.
void show_shipped_kernel(Device on) {
  if (!on.is_cuda()) return;
  const TensorList layer = operands("linear", {16384, 1536, 384}, DType::f16).inputs;
  const Tensor x = layer[0].to(on), weight = layer[1].to(on);
  for (const bool has_activation : {false, true}) {
    auto step = compile([&] { return has_activation ? relu(linear(x, weight)) : linear(x, weight); });
    step();
    std::cout << (has_activation ? "\nWith relu:\n" : "\nA compiled linear layer:\n")
              << step.explain({.measure = true});
  }
}

}  // namespace

Lesson describe() {
  return {.title = "Lesson 14: asynchronous copies and wgmma",
          .tables = {table_of("linear"), table_of("matmul")},
          .hint = "Start from step 1. A row of b's box is one term, so how many bytes are 16 terms?",
          .goal = goal,
          .finale = show_shipped_kernel};
}

}  // namespace lesson
