// The solution of exercise 7.
#include "harness/steps.h"

namespace lesson {
namespace {

struct Slopes {
  float by_x, by_beta;
};

// With s = sigmoid(beta x), whose own slope is s (1 - s): the product rule for x, and the chain rule alone for beta.
__device__ Slopes slopes_at(float x, float beta) {
  const float s = 1 / (1 + expf(-beta * x)), bend = x * s * (1 - s);
  return {s + beta * bend, x * bend};
}

constexpr int lanes = 32;

__global__ void swish_grad(const float* x, const float* beta, const float* dy, float* dx, float* dbeta, int rows,
                           int columns) {
  const int column = blockIdx.x * lanes + threadIdx.x;
  if (column >= columns) return;
  const float b = beta[column];
  float sum = 0;
  for (int row = 0; row < rows; ++row) {
    const float upstream = dy[row * columns + column];
    const Slopes slopes = slopes_at(x[row * columns + column], b);
    dx[row * columns + column] = upstream * slopes.by_x;
    sum += upstream * slopes.by_beta;
  }
  dbeta[column] = sum;
}

bool fits(const Call& call) { return call.input(0).numel() < 1 << 30; }

void run(const Call& call) {
  const int rows = call.input(0).size(0), columns = call.input(0).size(1);
  launch(call, swish_grad, {blocks_for(columns, lanes), lanes}, in<float>(call, 0), in<float>(call, 1),
         in<float>(call, 2), out<float>(call, 0), out<float>(call, 1), rows, columns);
}

const Steps steps = {{.op = "swish_grad", .name = "solution", .accepts = fits, .run = run}};

}  // namespace
}  // namespace lesson
