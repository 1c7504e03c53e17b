#include "harness/lesson.h"

#include "kiln/ops/random.h"

namespace lesson {
namespace {

using namespace kiln;

struct Sizes {
  int64_t m, n, k;
};

constexpr Sizes simulated_sizes = {128, 128, 64};

Sample product(Sizes s, DType dtype) { return {{randn({s.m, s.k}, {dtype}), randn({s.k, s.n}, {dtype})}}; }
Sample layer(Sizes s, DType dtype) { return {{randn({s.m, s.k}, {dtype}), randn({s.n, s.k}, {dtype})}}; }

// Odd sizes, which only steps 1 to 3 take; then several tiles down, across and along k, the last of each ragged.
std::vector<Sample> product_samples() {
  return {product({3, 5, 7}, DType::f64), product({5, 12, 20}, DType::f64), product({131, 8, 8}, DType::f64),
          product({2, 136, 8}, DType::f64), product({9, 24, 72}, DType::f64)};
}

std::vector<Sample> layer_samples() { return {layer({3, 5, 7}, DType::f64), layer({35, 37, 41}, DType::f64)}; }

std::string goal(const simulator::Counts& counts) {
  const auto [m, n, k] = simulated_sizes;
  const int64_t elements = m * n * k / 16 + m * n;  // each tile of y reads 2 * 32 elements a term, and is written once
  if (counts.bytes_moved() > 4 * elements) return "each tile should be copied once, with the lanes along its rows";
  return counts.bank_conflicts() == 0 ? "" : "the lanes meet in a bank: a column of a 32 by 32 tile lies in just one";
}

}  // namespace

Lesson describe() {
  const Table in_f32 = {.op = "matmul",
                        .samples = product_samples,
                        .simulated = [] { return product(simulated_sizes, DType::f32); },
                        .timed =
                            [] {
                              return product({4096, 4096, 4096}, DType::f32);
                            },
                        .rivals = {{"cuBLAS in full f32", "cublas"}},
                        .tf32 = true};
  const Table in_f16 = {.op = "matmul",
                        .simulated = [] { return product(simulated_sizes, DType::f16); },
                        .timed =
                            [] {
                              return product({4096, 4096, 4096}, DType::f16);
                            }};
  const Table exercise = {.op = "linear",
                          .samples = layer_samples,
                          .simulated = [] { return layer(simulated_sizes, DType::f32); },
                          .timed =
                              [] {
                                return layer({4096, 4096, 4096}, DType::f32);
                              }};
  return {.title = "Lesson 5: the matrix product",
          .tables = {in_f32, in_f16, exercise},
          .hint = "Start from step 3. Copy both tiles with the lanes along k, and then see how the weight's is read.",
          .goal = goal};
}

}  // namespace lesson
