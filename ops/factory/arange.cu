#include "factory/arange.h"
#include "kiln/detail/kernel_tools.h"

namespace kiln {
namespace {

template <class T>
__global__ void arange_kernel(T* out, int64_t count, detail::Ramp<T> ramp) {
  for (int64_t i = cuda::thread_index(); i < count; i += cuda::thread_count()) out[i] = ramp(i);
}

void run(const Call& call) {
  const Tensor& out = call.input(0);
  with_dtype(out.dtype(), [&]<class T>() {
    cuda::launch(call, arange_kernel<T>, {cuda::blocks_for(out.numel(), 256), 256}, out.data<T>(), out.numel(),
                 detail::Ramp<T>(call.attrs<detail::ArangeAttrs>()));
  });
}

const Kernel& kernel =
    add_kernel("arange", {.name = "ramp", .device = DeviceType::cuda, .run = run, .may_overlap = true});

}  // namespace
}  // namespace kiln
