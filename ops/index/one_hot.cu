#include "kiln/detail/kernel_tools.h"

namespace kiln {
namespace {

constexpr int threads = 256;

/// A thread writes one element. The first of each row checks its index.
__global__ void __launch_bounds__(threads)
    one_hot_kernel(const int64_t* __restrict__ indices, int64_t* __restrict__ out, int64_t count, int64_t classes,
                   cuda::Divider by_classes, IndexError error) {
  const int64_t i = cuda::thread_index();
  if (i >= count) return;
  const auto [row, column] = by_classes(i);
  const int64_t index = indices[row];
  out[i] = index == column ? 1 : 0;
  if (column == 0 && (index < 0 || index >= classes)) error.report(index, row, classes);
}

void write_rows(const Call& call) {
  const int64_t count = call.output().numel(), classes = call.output().size(-1);
  cuda::launch(call, one_hot_kernel, {cuda::blocks_for(count, threads), threads}, call.in<int64_t>(0),
               call.out<int64_t>(), count, classes, cuda::Divider(classes), IndexError(call, "index"));
}

const Kernel& one_hot_cuda = add_kernel(
    "one_hot", {.name = "rows", .device = DeviceType::cuda, .run = write_rows, .may_overlap = true, .may_fuse = true});

}  // namespace
}  // namespace kiln
