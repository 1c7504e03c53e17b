#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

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

/// Makes `device` current for this thread's CUDA calls. Cheap where it already is.
void activate(Device device);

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
