// Exercise 3: the mean loss, with the same bits on every run. Check it with `./dev lesson 3 --exercise`.
#include "3_nll_loss/batch.h"

namespace lesson {
namespace {

constexpr int threads = 256;

// Leaves in partials[blockIdx.x] the sum of this block's losses (x), and how many of its targets count (y).
__global__ void sum_and_count(Batch batch, float2* partials) {
  // Your code goes here: use shuffles, and no atomics. There may be more rows than threads, or fewer.
}

// One block. The divisor is the number of targets that count. Where it is 0, so is the mean.
__global__ void divide(const float2* partials, unsigned count, float* mean, float* divisor) {
  // Your code goes here.
}

unsigned blocks(const Call& call) { return 8 * multiprocessors(call); }

void run(const Call& call) {
  auto* partials = call.scratch<float2>();
  launch(call, sum_and_count, {blocks(call), threads}, batch_of(call), partials);
  launch(call, divide, {1, threads}, partials, blocks(call), out<float>(call, 0), out<float>(call, 1));
}

const Steps steps = {{.op = "nll_loss",
                      .name = "your kernel",
                      .accepts = [](const Call& call) { return is_batch_with(call, kiln::Reduction::mean); },
                      .scratch = [](const Call& call) { return blocks(call) * sizeof(float2); },
                      .run = run}};

}  // namespace
}  // namespace lesson
