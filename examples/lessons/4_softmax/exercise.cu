// Exercise 4: the gradient of cross-entropy, in one pass. Check it with `./dev lesson 4 --exercise`.
#include "4_softmax/rows.h"

namespace lesson {
namespace {

// A row of dx is dy[row] times the row's softmax, less dy[row] at its target. An ignored row is all zeros.
// saved[2 * row] is the row's maximum, and saved[2 * row + 1] is log(sum(exp(x - maximum))). A block takes a row.
__global__ void cross_entropy_grad(const float* dy, const float* logits, Targets targets, const float* saved,
                                   float* dx) {
  // Your code goes here: read each logit once. Some are as large as 1000.
}

void run(const Call& call) {
  const kiln::Tensor& logits = call.input(3);
  launch(call, cross_entropy_grad, {rows_of(logits), 256}, in<float>(call, 0), in<float>(call, 3),
         targets_of(call, logits), in<float>(call, 5), out<float>(call));
}

bool accepts(const Call& call) { return is_matrix(call.input(3)) && is_plain_cross_entropy(call); }

const Steps steps = {{.op = "cross_entropy_grad", .name = "your kernel", .accepts = accepts, .run = run}};

}  // namespace
}  // namespace lesson
