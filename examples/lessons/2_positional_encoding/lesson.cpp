#include "harness/lesson.h"

#include "harness/flaw.h"
#include "kiln/kernel/builtin_attrs.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/random.h"

namespace lesson {
namespace {

using namespace kiln;

constexpr int64_t simulated_rows = 256, timed_rows = 65536, dim = 1024;
constexpr PositionalEncodingOptions planar = {};
constexpr PositionalEncodingOptions interleaved = {.layout = EncodingLayout::interleaved_sin_cos,
                                                   .downscale_freq_shift = 0};

/// Positions from 0 to `last`.
Tensor positions(int64_t rows, double last, DType dtype) { return rand({rows}, {dtype}) * last; }

// Ragged along both sides, with several blocks along each. Only the exercise is held to large positions here.
std::vector<Sample> samples() {
  const auto sample = [](int64_t rows, int64_t width, double last, const PositionalEncodingOptions& options) {
    return Sample{{positions(rows, last, DType::f64)}, PositionalEncodingAttrs{width, options}};
  };
  return {sample(19, 8, 30, {.scale = 0.5, .max_period = 100}), sample(257, 6, 30, planar), sample(1, 1032, 30, planar),
          sample(3, 6, 30, {.layout = interleaved.layout, .scale = 0.5}), sample(5, 518, 1e6, interleaved)};
}

Table table(const PositionalEncodingOptions& options, std::vector<Sample> (*checked)() = nullptr) {
  const auto call = [options](int64_t rows) {
    return Sample{{positions(rows, 30, DType::f32)}, PositionalEncodingAttrs{dim, options}};
  };
  return {.op = "positional_encoding",
          .samples = checked,
          .simulated = [=] { return call(simulated_rows); },
          .timed = [=] { return call(timed_rows); }};
}

void show_large_angles(Device device) {
  TensorList inputs, exact;
  for (const double last : {1e1, 1e3, 1e5, 1e6}) {
    inputs.push_back(positions(16, last, DType::f32));
    exact.push_back(positional_encoding(inputs.back().to(DType::f64), 64));
  }
  const auto error = [&](size_t column) {
    return largest_error(positional_encoding(inputs[column].to(device), 64), exact[column]);
  };
  show({.title = "Largest error, for positions up to",
        .op = "positional_encoding",
        .columns = {"10", "1000", "100000", "1000000"},
        .measure = error,
        .limit = 1e-5,
        .flawed = {"1 down the columns", "2 along the rows", "3 one launch"},
        .sound = {"4 whole turns dropped", "5 a tile for each thread"}});
}

}  // namespace

Lesson describe() {
  return {
      .title = "Lesson 2: positional encoding",
      .tables = {table(planar, samples), table(interleaved)},
      .hint = "Step 4 shows how to keep large angles exact. A sine and its cosine are neighbours: store a float2.",
      .goal =
          [](const simulator::Counts& counts) {
            return counts.stores.sectors * simulator::sector_bytes <= simulated_rows * dim * 4
                       ? ""
                       : "each store should fill whole sectors, so that none is written twice";
          },
      .finale = show_large_angles,
  };
}

}  // namespace lesson
