#include "harness/lesson.h"

#include "kiln/ops/arithmetic.h"
#include "kiln/ops/factory.h"
#include "kiln/ops/random.h"

namespace lesson {
namespace {

using namespace kiln;

constexpr int64_t simulated_size = 1 << 16, timed_size = 1 << 26;

Sample forward(int64_t n, DType dtype) { return {{rand({n}, {dtype})}}; }
Sample backward(int64_t n, DType dtype) { return {{rand({n}, {dtype}) + 0.5, randn({n}, {dtype})}}; }

// Less than one access, a ragged end, and more than one stride of the simulator's grid.
std::vector<Sample> forward_samples() {
  return {forward(3, DType::f64), forward(1031, DType::f64), forward(17003, DType::f64)};
}

std::vector<Sample> backward_samples() {
  const Sample zeros = {{tensor<double>({0, 1, 0, 2, 0}), tensor<double>({0, 0, 0, 3, 0})}};
  return {backward(3, DType::f64), backward(2055, DType::f64), zeros};
}

Table table(const char* op, Sample (*make)(int64_t, DType), DType dtype, std::vector<Sample> (*samples)() = nullptr) {
  return {.op = op,
          .samples = samples,
          .simulated = [=] { return make(simulated_size, dtype); },
          .timed = [=] { return make(timed_size, dtype); }};
}

}  // namespace

Lesson describe() {
  return {
      .title = "Lesson 1: sqrt and its gradient",
      .tables = {table("sqrt", forward, DType::f32, forward_samples), table("sqrt", forward, DType::f16),
                 table("sqrt_grad", backward, DType::f32, backward_samples)},
      .hint = "Step 3 shows the 16-byte accesses and the last n % 4 elements, and step 5 the guard.",
      .goal =
          [](const simulator::Counts& counts) {
            const bool is_wide = counts.loads.sectors_per_request() > 15 && counts.stores.sectors_per_request() > 15;
            return is_wide && counts.bytes_moved() < 13 * simulated_size
                       ? ""
                       : "each load and store should move a float4 for each thread: 16 sectors a request, none twice";
          },
  };
}

}  // namespace lesson
