// An answer to exercise 14.
#include "14_hopper/boxes.h"
#include "harness/steps.h"

namespace lesson {
namespace {

using namespace boxes;

// A box of b has a row for each term, so 16 terms further on is 16 rows further down.
__global__ void __launch_bounds__(group_threads) input_gradient(Matrix a, Matrix b, Half* c) {
  char *const a_box = first_box(), *const b_box = a_box + box_bytes;
  const int top = blockIdx.y * side, left = blockIdx.x * side;
  hopper::Sums<side> sums{};
  for (int first = 0; first < a.columns; first += side) {
    copy_by_hand(a_box, a, top, first);
    copy_by_hand(b_box, b, first, left);
    hopper::publish_shared();
    __syncthreads();
    hopper::begin_products();
#pragma unroll
    for (int term = 0; term < side; term += 16) {
      sums.multiply<Half, false, true>(hopper::describe_boxes(hopper::shared_address(a_box) + 2 * term),
                                       hopper::describe_boxes(hopper::shared_address(b_box) + 128 * term));
    }
    hopper::end_products();
    hopper::wait_for_products<0>();
    __syncthreads();
  }
  write_sums(sums, c, a.rows, b.columns, top, left);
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
