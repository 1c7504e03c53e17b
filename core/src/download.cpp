#include "kiln/detail/download.h"

#include <cstring>

#include "allocator.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/tensor_access.h"

namespace kiln::detail {

void Download::PinnedFree::operator()(Block* block) const { pinned_allocator().free(block); }

Download::Download(const Tensor& tensor) {
  const Device device = tensor.device();
  if (device.is_cpu() || tensor.numel() == 0) {
    values_ = tensor.detach().to(Device::cpu()).clone();
    return;
  }
  const gpu::DeviceScope scope(device);
  const Tensor source = tensor.detach().contiguous();
  const Stream stream = Stream::current(device);
  values_ = empty(source.shape(), {.dtype = source.dtype()});
  copied_ = gpu::make_timestamp(device);
  CachingAllocator& allocator = pinned_allocator();
  pinned_.reset(allocator.allocate(source.nbytes(), &allocator));  // it belongs to no stream
  storage_of(source).record_use(stream);
  gpu::copy_on_device(CachingAllocator::address(pinned_.get()), address_of(source), source.nbytes(), stream);
  copied_->record(stream);
}

// The pinned memory must not be used again while the GPU may still write it.
Download::~Download() {
  try {
    if (!has_arrived()) copied_->wait();
  } catch (const Error&) {
    return;  // a GPU that has failed writes no more
  }
}

bool Download::has_arrived() const { return copied_ == nullptr || copied_->is_reached(); }

Tensor Download::values() const {
  if (pinned_ != nullptr) std::memcpy(address_of(values_), CachingAllocator::address(pinned_.get()), values_.nbytes());
  return values_;
}

}  // namespace kiln::detail
