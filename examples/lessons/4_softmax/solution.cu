// The solution of exercise 4.
#include "4_softmax/rows.h"

namespace lesson {
namespace {

__global__ void cross_entropy_grad(const float* dy, const float* logits, Targets targets, const float* saved,
                                   float* dx) {
  const int row = blockIdx.x, n = targets.classes, target = targets.of(row);
  const float upstream = dy[row], top = saved[2 * row], log_sum = saved[2 * row + 1];
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    const float probability = expf((logits[row * n + i] - top) - log_sum);
    // An ignored row has no saved maximum, so its exp may overflow: multiplying by 0 would give NaN.
    dx[row * n + i] = target < 0 ? 0 : upstream * (i == target ? probability - 1 : probability);
  }
}

void run(const Call& call) {
  const kiln::Tensor& logits = call.input(3);
  launch(call, cross_entropy_grad, {rows_of(logits), 256}, in<float>(call, 0), in<float>(call, 3),
         targets_of(call, logits), in<float>(call, 5), out<float>(call));
}

bool accepts(const Call& call) { return is_matrix(call.input(3)) && is_plain_cross_entropy(call); }

const Steps steps = {{.op = "cross_entropy_grad", .name = "solution", .accepts = accepts, .run = run}};

}  // namespace
}  // namespace lesson
