// The peak of the instructions that this build of kiln may use.
#include <algorithm>
#include <cmath>

#include "kiln/detail/cpu_vectors.h"
#include "kiln/detail/stopwatch.h"
#include "kiln/kernel/parallel.h"

namespace kiln::timing {
namespace {

constexpr int chains = 12;  // enough to hide the latency of two units, and few enough for 16 registers
constexpr int rounds = 1 << 20;

template <int Bytes>
struct Vector {
  using Floats [[gnu::vector_size(Bytes)]] = float;
};

template <int Bytes>
float multiply_add(detail::VectorBytes<Bytes> /*width*/, float start) {
  using Floats = typename Vector<Bytes>::Floats;
  Floats values[chains];
  for (int i = 0; i < chains; ++i) values[i] = Floats{} + (start + static_cast<float>(i));
  for (int round = 0; round < rounds; ++round) {
    for (Floats& value : values) value = value * 0.999F + 0.001F;
  }
  Floats total{};
  for (const Floats& value : values) total += value;
  float result = 0;
  for (size_t lane = 0; lane < Bytes / sizeof(float); ++lane) result += total[lane];
  return result;
}

}  // namespace

double measure_cpu_flops() {
  std::vector<float> results(num_threads());
  const auto on_each_thread = [&] {
    parallel_for(num_threads(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        results[i] = detail::with_widest_vectors([&](auto width) { return multiply_add(width, results[i]); });
    });
  };
  double least = INFINITY;
  for (int i = 0; i < 25; ++i) least = std::min(least, seconds_of(on_each_thread));
  const double lanes = static_cast<double>(detail::vector_bytes()) / sizeof(float);
  return 2.0 * lanes * chains * rounds * num_threads() / least;
}

}  // namespace kiln::timing
