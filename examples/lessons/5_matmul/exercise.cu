// Exercise 5: a linear layer, whose second matrix lies transposed. Check it with `./dev lesson 5 --exercise`.
#include "harness/steps.h"

namespace lesson {
namespace {

constexpr int tile = 32;

// y[i][j] is the sum of x[i][t] * weight[j][t] over t, for x [m, k] and weight [n, k]. The launch is step 3's: a block
// of 32 by 32 threads for each tile of y, with blockIdx.x along its rows.
__global__ void linear_tiles(const float* x, const float* weight, float* y, int m, int n, int k) {
  // Your code goes here: tiles in shared memory, with every global access coalesced and no bank conflict.
}

bool accepts(const Call& call) {
  const kiln::Tensor &x = call.input(0), &weight = call.input(1);
  return x.rank() == 2 && !call.has_input(2) && std::max({x.size(0), x.size(1), weight.size(0)}) <= 1 << 15;
}

void run(const Call& call) {
  const int m = call.input(0).size(0), k = call.input(0).size(1), n = call.input(1).size(0);
  launch(call, linear_tiles, {dim3(blocks_for(n, tile), blocks_for(m, tile)), dim3(tile, tile)}, in<float>(call, 0),
         in<float>(call, 1), out<float>(call), m, n, k);
}

const Steps steps = {{.op = "linear", .name = "your kernel", .accepts = accepts, .run = run}};

}  // namespace
}  // namespace lesson
