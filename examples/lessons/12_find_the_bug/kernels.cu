// Lesson 12: one bug, found and mended. exercise.cu has ten more.
#include "12_find_the_bug/matrices.h"

namespace lesson {
namespace {

// y[row] = the largest of x[row]. The gradient goes to the element that was chosen.
__global__ void row_max_grad_at_first(Input x, Input dy, Output dx) {
  const int row = thread_number();
  if (row >= x.rows) return;
  float top = x(row, 0);
  for (int i = 1; i < x.columns; ++i) top = fmaxf(top, x(row, i));
  for (int i = 0; i < x.columns; ++i) dx(row, i) = x(row, i) == top ? dy[row] : 0;
}

// Where several are the largest, they share it.
__global__ void row_max_grad(Input x, Input dy, Output dx) {
  const int row = thread_number();
  if (row >= x.rows) return;
  float top = x(row, 0), ties = 0;
  for (int i = 1; i < x.columns; ++i) top = fmaxf(top, x(row, i));
  for (int i = 0; i < x.columns; ++i) ties += x(row, i) == top ? 1 : 0;
  for (int i = 0; i < x.columns; ++i) dx(row, i) = x(row, i) == top ? dy[row] / ties : 0;
}

template <void (*kernel)(Input, Input, Output)>
void run(const Call& call) {
  launch(call, kernel, cover(x_of(call).rows), x_of(call), dy_of(call), dx_of(call));
}

const Steps steps = {
    {.op = "row_max_backward", .name = "the first attempt", .run = run<row_max_grad_at_first>, .is_broken = true},
    {.op = "row_max_backward", .name = "mended", .run = run<row_max_grad>},
};

}  // namespace
}  // namespace lesson
