#include "harness/lesson.h"

#include <cmath>

#include "harness/registry.h"
#include "kiln/detail/attention.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/random.h"

namespace lesson {
namespace {

using namespace kiln;

constexpr int64_t size = 32;

struct Sizes {
  int64_t batch, heads, queries, keys;
  bool is_causal = false;
};

Sample forward(const Sizes& s, DType dtype) {
  const auto vectors = [&](int64_t length) { return randn({s.batch, s.heads, length, size}, {dtype}); };
  return {{vectors(s.queries), vectors(s.keys), vectors(s.keys), {}, {}, {}},
          detail::AttentionAttrs{.scale = 1 / std::sqrt(double{size}), .is_causal = s.is_causal}};
}

// The gradient takes the forward op's results. log_sum is f32 in a sample, so that checks do not convert it.
Sample backward(const Sizes& s, DType dtype) {
  Sample sample = forward(s, dtype);
  const TensorList results = find_op("attention").call(sample.inputs, sample.attrs);
  sample.inputs.insert(sample.inputs.end(),
                       {results[0].contiguous(), results[1].to(DType::f32), randn(results[0].shape(), {dtype})});
  return sample;
}

Table table(const char* op, Sample (*make)(const Sizes&, DType), const std::vector<Sizes>& checked,
            const Sizes& simulated, const Sizes& timed) {
  const auto samples = [=] {
    std::vector<Sample> all;
    all.reserve(checked.size());
    for (const Sizes& sizes : checked) all.push_back(make(sizes, DType::f64));
    return all;
  };
  return {.op = op,
          .samples = samples,
          .simulated = [=] { return make(simulated, DType::f32); },
          .timed = [=] { return make(timed, DType::f32); },
          .tf32 = true,
          .shows_scratch = true};
}

// The samples have several heads, several ragged tiles of queries, of keys, and under the mask of both.
std::vector<Table> tables_of_steps() {
  const Sizes simulated = {1, 1, 128, 128}, timed = {64, 1, 1024, 1024};
  const std::vector<Sizes> unmasked = {{1, 2, 3, 2}, {1, 1, 67, 2}, {1, 1, 2, 67}}, causal = {{1, 1, 66, 65, true}};
  std::vector<Sizes> both = unmasked;
  both.push_back(causal[0]);
  return {table("attention", forward, unmasked, simulated, timed),
          table("attention", forward, causal, {1, 1, 128, 128, true}, {64, 1, 1024, 1024, true}),
          table("attention_grad", backward, both, simulated, timed)};
}

constexpr Sizes one_query = {1, 2, 1, 256};

// Fewer keys than warps, and then some for each. In the last sample the scores are too large for a plain exp.
Table table_of_exercise() {
  Table exercise = table("attention", forward, {}, one_query, {512, 1, 1, 2048});
  exercise.samples = [] {
    Sample sharp = forward({1, 2, 1, 9}, DType::f64);
    sharp.inputs[0] = sharp.inputs[0] + 5;
    sharp.inputs[1] = sharp.inputs[1] * 0.1 + 3.5;
    return std::vector{forward({2, 2, 1, 3}, DType::f64), forward({1, 1, 1, 37}, DType::f64), sharp};
  };
  return exercise;
}

std::string goal(const simulator::Counts& counts) {
  const int64_t floor = 2 * one_query.heads * one_query.keys * size * 4;
  if (counts.bytes_moved() > floor + floor / 10) return "it should read each key and each value once, a warp at a time";
  return counts.barriers <= 2 * counts.blocks ? "" : "the warps need to meet only once, at the end";
}

}  // namespace

Lesson describe() {
  return {
      .title = "Lesson 13: fused attention",
      .tables = build().is_exercise ? std::vector{table_of_exercise()} : tables_of_steps(),
      .hint = "`Gatherer::take` fades one side to the larger maximum, and `merge` fades both. A score is a warp's sum.",
      .goal = goal};
}

}  // namespace lesson
