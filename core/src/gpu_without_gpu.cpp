#include "kiln/detail/gpu.h"
#include "kiln/detail/gpu_timing.h"
#include "kiln/detail/lane_graph.h"
#include "kiln/detail/lending.h"
#include "kiln/detail/runtime_compile.h"
#include "kiln/error.h"
#include "raw_allocators.h"

namespace kiln::detail {
namespace {

[[noreturn]] void fail_without_gpu() { throw Error(gpu::why_unavailable()); }

}  // namespace

void wait_quietly(Device) noexcept {}
std::unique_ptr<RawAllocator> make_gpu_memory(Device) { fail_without_gpu(); }
std::unique_ptr<RawAllocator> make_pinned_memory() { return make_host_memory(false); }

rtc::Function rtc::load(const Source&, Device, const char*) { fail_without_gpu(); }
void rtc::launch(Function, const Grid&, void**, const Stream&, bool) { fail_without_gpu(); }

namespace gpu {

int device_count() { return 0; }
std::string why_unavailable() { return "kiln was built without CUDA (configure with -DKILN_CUDA=ON)"; }
void synchronize_all() {}
void throw_index_error_if_any() {}
int64_t synchronization_count() { return 0; }
void push_nvtx_range(const char*) noexcept {}
void pop_nvtx_range() noexcept {}

const Properties& properties(Device) { fail_without_gpu(); }
std::string why_no_code(Device) { fail_without_gpu(); }
void DeviceScope::enter(int) { fail_without_gpu(); }
void DeviceScope::restore() const noexcept {}
void* create_stream(Device) { fail_without_gpu(); }
void make_wait(const Stream&, const Stream&) { fail_without_gpu(); }
void synchronize(const Stream&) { fail_without_gpu(); }
void copy_to_device(void*, const void*, size_t, const Stream&) { fail_without_gpu(); }
void copy_to_host(void*, const void*, size_t, const Stream&) { fail_without_gpu(); }
void copy_on_device(void*, const void*, size_t, const Stream&) { fail_without_gpu(); }
IndexErrorRecord* index_error_record() { fail_without_gpu(); }
unsigned* tickets(const Stream&) { fail_without_gpu(); }
std::unique_ptr<LaneGraph> capture_lanes(Device, int, const std::function<void(LaneCapture&)>&) { fail_without_gpu(); }
std::unique_ptr<Timestamp> make_timestamp(Device) { fail_without_gpu(); }

}  // namespace gpu
}  // namespace kiln::detail
