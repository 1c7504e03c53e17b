// Exercise 14: a layer's input gradient, whose weight lies the other way. Check it with `./dev lesson 14 --exercise`.
#include "14_hopper/boxes.h"
#include "harness/steps.h"

namespace lesson {
namespace {

using namespace boxes;

// c = a b, for a [m, k] and b [k, n]. The launch is step 1's: one group and two boxes for each 64 by 64 elements of c.
__global__ void __launch_bounds__(group_threads) input_gradient(Matrix a, Matrix b, Half* c) {
  // Your code goes here: copy b's boxes as they lie, and let the matrix instruction transpose them.
}

void run(const Call& call) {
  const Matrix a = matrix_of(call.input(0)), b = matrix_of(call.input(1));
  const dim3 blocks(blocks_for(b.columns, side), blocks_for(a.rows, side));
  launch(call, input_gradient, {blocks, group_threads, slack + 2 * box_bytes}, a, b, out<Half>(call));
}

const Steps steps = {
    {.op = "matmul", .name = "your kernel", .dtype = DType::f16, .accepts = has_aligned_rows, .run = run}};

}  // namespace
}  // namespace lesson
