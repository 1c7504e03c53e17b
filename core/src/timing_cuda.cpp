#include <nvtx3/nvToolsExt.h>

#include "kiln/detail/gpu_timing.h"
#include "runtime_cuda.h"

namespace kiln::detail::gpu {
namespace {

class TimedEvent final : public Timestamp {
 public:
  explicit TimedEvent(Device device) : device_(device) {
    const DeviceScope scope(device);
    cudaEvent_t made = nullptr;
    check(cudaEventCreate(&made), "making an event");
    event_.reset(made);
  }

  void record(const Stream& stream) override {
    const DeviceScope scope(stream.device());
    check(cudaEventRecord(event_.get(), handle_of(stream)), "recording an event");
  }

  bool is_reached() const override {
    const DeviceScope scope(device_);
    const cudaError_t status = cudaEventQuery(event_.get());
    if (status != cudaErrorNotReady) check(status, "asking after an event");
    ignore(status);
    return status == cudaSuccess;
  }

  void wait() const override {
    const DeviceScope scope(device_);
    check(cudaEventSynchronize(event_.get()), "waiting for an event");
    count_synchronization();
  }

  double seconds_since(const Timestamp& earlier) const override {
    const DeviceScope scope(device_);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, static_cast<const TimedEvent&>(earlier).event_.get(), event_.get()),
          "reading the time between two events");
    return milliseconds * 1e-3;
  }

 private:
  Device device_;
  Event event_;
};

}  // namespace

std::unique_ptr<Timestamp> make_timestamp(Device device) { return std::make_unique<TimedEvent>(device); }

void push_nvtx_range(const char* name) noexcept { nvtxRangePushA(name); }

void pop_nvtx_range() noexcept { nvtxRangePop(); }

}  // namespace kiln::detail::gpu
