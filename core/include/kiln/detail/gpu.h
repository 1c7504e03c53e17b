#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "kiln/error.h"
#include "kiln/stream.h"

/// All that the portable code asks of the CUDA runtime. A build without CUDA has no devices, and so never gets further.
namespace kiln::detail {
struct IndexErrorRecord;
}

namespace kiln::detail::gpu {

/// GPUs past this many are not used.
inline constexpr int max_devices = 64;

/// 0 where there is no GPU, and then `why_unavailable` gives the reason.
int device_count();
std::string why_unavailable();

struct Properties {
  std::string name;
  int compute_capability;  // 90 for 9.0
  int multiprocessors;
  size_t max_shared_bytes;  // for one block, after opting in
  size_t l2_bytes;
};
/// Read once for each device.
const Properties& properties(Device device);

/// Empty if the build has code that this GPU can run.
std::string why_no_code(Device device);

/// Makes a GPU current for this thread's CUDA calls, and at the end of the scope whatever was current before, so that
/// other code's work stays on its own GPU. It is cheap where that GPU is current already, and does nothing for the CPU.
class DeviceScope {
 public:
  explicit DeviceScope(Device device) {
    if (device.is_cuda()) enter(device.index());
  }
  /// For calls that any GPU will serve. On a thread that has none, the runtime would choose one and leave it current.
  DeviceScope() { remember(); }
  ~DeviceScope() {
    if (must_restore_) restore();
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  void enter(int index);
  void remember() noexcept;
  void restore() const noexcept;

  void* previous_ = nullptr;  // a context of the driver's
  bool must_restore_ = false;
};

/// Gives the cached memory of every GPU back to the driver. It does nothing on a thread that is capturing a graph.
void release_cached_memory();

/// The driver, cuBLASLt and cuDNN take memory of their own, for code and for graphs, and cannot have what kiln has
/// cached. This calls `attempt`, and if that runs out of memory, frees the cache and calls it once more. Hold no lock.
template <class Attempt>
decltype(auto) with_room(const Attempt& attempt) {
  try {
    return attempt();
  } catch (const OutOfMemory&) {
    release_cached_memory();
  }
  return attempt();
}

/// Throws a failure of cuBLASLt or cuDNN: OutOfMemory if the library says so or the current GPU is full, since they
/// report code that they had no room to load as other failures.
[[noreturn]] void fail_in_library(const std::string& message, bool says_out_of_memory);

/// A stream that does not wait for the default one.
void* create_stream(Device device);
void make_wait(const Stream& waiting, const Stream& other);
/// Both wait, count as a host synchronisation, and throw a recorded index error.
void synchronize(const Stream& stream);
void synchronize_all();
/// Throws an index error that a kernel has recorded by now. While there is none it only reads two words.
void throw_index_error_if_any();
/// How often the host has waited for a GPU.
int64_t synchronization_count();

/// Queues a copy. The source may be changed or freed on return: small ones pass through cached pinned memory.
void copy_to_device(void* to, const void* from, size_t bytes, const Stream& stream);
/// Copies and synchronises the stream.
void copy_to_host(void* to, const void* from, size_t bytes, const Stream& stream);
/// Queues a copy within a GPU.
void copy_on_device(void* to, const void* from, size_t bytes, const Stream& stream);

/// The record that kernels write bad indices to: one for the process, at an address valid on host and devices.
IndexErrorRecord* index_error_record();
/// `Call::ticket_count` zeroed counters that belong to this stream.
unsigned* tickets(const Stream& stream);

}  // namespace kiln::detail::gpu
