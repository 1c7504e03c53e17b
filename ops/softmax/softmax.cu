#include "softmax/rows.cuh"
#include "softmax/softmax.h"

namespace kiln::rows {
namespace {

template <class RowOp>
Kernel kernel_of(RowOp op) {
  return {.name = "rows",
          .device = DeviceType::cuda,
          .run = [op](const Call& call) { run_on_cuda(call, op); },
          .may_overlap = true,
          .may_fuse = true};
}

const Kernel& softmax_kernel = add_kernel("softmax", kernel_of(Softmax<bool>{.is_log = false}));
const Kernel& softmax_grad_kernel = add_kernel("softmax_grad", kernel_of(SoftmaxGrad<bool>{.is_log = false}));
const Kernel& log_softmax_kernel = add_kernel("log_softmax", kernel_of(Softmax<bool>{.is_log = true}));
const Kernel& log_softmax_grad_kernel = add_kernel("log_softmax_grad", kernel_of(SoftmaxGrad<bool>{.is_log = true}));

}  // namespace
}  // namespace kiln::rows
