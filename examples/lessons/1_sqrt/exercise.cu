// Exercise 1: the gradient of sqrt, with 16-byte accesses. Check it with `./dev lesson 1 --exercise`.
#include "harness/steps.h"

namespace lesson {
namespace {

// dx = 0.5 dy / y, but 0 wherever dy is 0. The launch has a thread for every four elements, rounded up.
__global__ void sqrt_grad_float4(const float* y, const float* dy, float* dx, int64_t n) {
  // Your code goes here: load a float4 of y and one of dy, and store one of dx. n may not be a multiple of 4.
}

void run(const Call& call) {
  const int64_t n = call.output().numel();
  launch(call, sqrt_grad_float4, {blocks_for(n, 4 * 256), 256}, in<float>(call, 0), in<float>(call, 1),
         out<float>(call), n);
}

const Steps steps = {{.op = "sqrt_grad", .name = "your kernel", .accepts = aligned_to_16, .run = run}};

}  // namespace
}  // namespace lesson
