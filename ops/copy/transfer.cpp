#include <cstring>

#include "kiln/detail/gpu.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

struct TransferAttrs {
  Device device;
};

void infer_transfer(Call& call) {
  const Tensor& x = call.input(0);
  call.add_output_on(call.attrs<TransferAttrs>().device, x.shape(), x.dtype(), contiguous_strides(x.shape()));
}

void run_transfer(const Call& call) {
  const Tensor &from = call.input(0), &to = call.output();
  if (call.device().is_cpu()) {
    std::memcpy(to.raw_data(), from.raw_data(), to.nbytes());
    return;
  }
  const auto copy = from.device().is_cpu() ? detail::gpu::copy_to_device
                    : to.device().is_cpu() ? detail::gpu::copy_to_host
                                           : detail::gpu::copy_on_device;
  copy(to.raw_data(), from.raw_data(), to.nbytes(), call.stream());
}

const Op& transfer_op = define_op({
    .name = "transfer",
    .infer = infer_transfer,
    .kernels = {{.name = "memcpy", .device = DeviceType::cpu, .run = run_transfer},
                {.name = "memcpy", .device = DeviceType::cuda, .run = run_transfer, .may_overlap = true}},
    .backward = [](const Backward& b) -> TensorList { return {b.grad().to(b.input_device(0))}; },
    .samples = []() -> std::vector<Sample> {
      return {{{randn({3, 5}, {DType::f64})}, TransferAttrs{Device::cpu()}}};
    },
});

}  // namespace

Tensor Tensor::to(Device device) const {
  if (device == this->device()) return *this;
  // Through the host, so that no stream of one GPU touches the memory of another.
  if (device.is_cuda() && this->device().is_cuda()) return to(Device::cpu()).to(device);
  if (is_contiguous() || !is_dense(*this)) return transfer_op({*this}, TransferAttrs{device});
  // The bytes go as they lie, so that a layout such as channels-last survives.
  const Shape order = detail::memory_order(*this);
  return permute(order).to(device).permute(detail::inverse_of(order));
}

}  // namespace kiln
