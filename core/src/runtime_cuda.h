#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <mutex>
#include <type_traits>

#include "kiln/detail/gpu.h"
#include "kiln/kernel/cuda_error.h"

/// What the files that call the CUDA runtime share.
namespace kiln::detail::gpu {

using cuda::check;

inline cudaStream_t handle_of(const Stream& stream) { return static_cast<cudaStream_t>(stream.handle()); }

/// Drops a status where nothing can be done about it, as in a destructor, so that no later call is blamed.
inline void ignore(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
}

template <auto Destroy>
struct Destroyer {
  template <class Handle>
  void operator()(Handle handle) const {
    const DeviceScope scope;
    ignore(Destroy(handle));
  }
};
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using RecordedGraph = Owned<cudaGraph_t, cudaGraphDestroy>;

/// Held during a capture, which a wait for the whole device would invalidate.
extern std::mutex capture_mutex;
/// Whether this thread is capturing.
bool is_capturing();

/// Waits for all streams of the active GPU, once no thread is capturing. An error if this one is.
cudaError_t wait_for_device();

/// Hold `capture_mutex`. Captures what `queue_work` queues on `stream`. If it throws, capture ends cleanly.
RecordedGraph record(const Stream& stream, const std::function<void(const Stream&)>& queue_work);

/// An event after what is queued on `stream`, which belongs to the active GPU.
Event mark(cudaStream_t stream);

/// Adds one to `synchronization_count`.
void count_synchronization();

/// Whether a `DeviceScope` has been opened for this GPU, and so whether it has a context.
bool is_in_use(int index);

}  // namespace kiln::detail::gpu
