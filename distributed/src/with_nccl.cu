#include <nccl.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <optional>

#include "kiln/detail/gpu.h"
#include "kiln/kernel/cuda_error.h"
#include "kiln/kernel/index_error.h"
#include "kiln/kernel/op.h"
#include "nccl_calls.h"
#include "sum_over_ranks.h"
#include "watchdog.h"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 13, 0), "kiln needs NCCL 2.13 or later");

namespace kiln::detail::nccl {
namespace {

/// In host memory that the GPU writes.
struct Progress {
  WorkCounts sums;
  int is_out_of_step = 0;
};

/// Never destroyed: NCCL would wait for every CUDA graph that holds a sum, and those may outlive the Job.
struct Connection {
  std::mutex mutex;  // one thread at a time may use a communicator
  ncclComm_t communicator = nullptr;
  Device device;
  int ranks = 1;
  std::atomic<uint64_t> calls_begun = 0, calls_ended = 0;
  volatile Progress* progress = nullptr;
  std::optional<Watchdog> watchdog;
};
Connection* connection = nullptr;

void check(ncclResult_t status, const char* doing) {
  if (status == ncclSuccess) return;
  fail("NCCL failed while ", doing, ": ", ncclGetErrorString(status), ": ", ncclGetLastError(nullptr));
}

// A graph's sums run without the host, so the GPU itself says how far they have come.
__device__ unsigned long long sums_begun, sums_ended;
__global__ void begin_sum(volatile Progress* progress, int64_t* signatures, int64_t own_signature) {
  progress->sums.begun = atomicAdd(&sums_begun, 1ULL) + 1;
  *signatures = own_signature;
}
__global__ void end_sum(volatile Progress* progress) { progress->sums.ended = atomicAdd(&sums_ended, 1ULL) + 1; }

// Sums that do not match may end, and then the error is thrown before anything is saved; or they may hang, and then the
// watchdog sees the flag.
__global__ void check_signatures(volatile Progress* progress, const int64_t* signatures, int64_t expected,
                                 IndexError error) {
  if (*signatures == expected) return;
  error.report(0, static_cast<int64_t>(sums_begun), 0);
  progress->is_out_of_step = 1;
}

WorkCounts read_counts() {
  return {.begun = connection->progress->sums.begun + connection->calls_begun,
          .ended = connection->progress->sums.ended + connection->calls_ended};
}

/// Runs a call in which the host may wait for other ranks, where the watchdog sees it.
template <class Blocking>
ncclResult_t watched(const Blocking& call) {
  ++connection->calls_begun;
  const ncclResult_t status = call();
  ++connection->calls_ended;
  return status;
}

std::string read_failure() {
  if (connection->progress->is_out_of_step != 0) return "the ranks are out of step: they sum different tensors";
  const std::unique_lock lock(connection->mutex, std::try_to_lock);
  if (!lock || connection->communicator == nullptr) return {};
  ncclResult_t status = ncclSuccess;
  if (ncclCommGetAsyncError(connection->communicator, &status) != ncclSuccess || status == ncclSuccess) return {};
  return concat(ncclGetErrorString(status), ": ", ncclGetLastError(connection->communicator));
}

ncclDataType_t type_of(DType dtype) {
  return dtype == DType::f32 ? ncclFloat32 : dtype == DType::f64 ? ncclFloat64 : ncclInt64;
}

// NCCL does not check that the ranks sum the same tensors, so they first sum a signature of theirs.
void compare_calls(const Call& call, cudaStream_t stream) {
  auto* const signatures = reinterpret_cast<int64_t*>(call.scratch());
  const int64_t own = signature_of_sum(call);
  const IndexError error(call, "the ranks are out of step: they sum different tensors, in sum {position} of the job");
  begin_sum<<<1, 1, 0, stream>>>(connection->progress, signatures, own);
  cuda::check(cudaGetLastError(), "counting a sum");
  check(watched([&] {
          return ncclAllReduce(signatures, signatures, 1, ncclInt64, ncclSum, connection->communicator, stream);
        }),
        "comparing a sum");
  check_signatures<<<1, 1, 0, stream>>>(connection->progress, signatures, own * connection->ranks, error);
  cuda::check(cudaGetLastError(), "comparing a sum");
}

// NCCL makes one launch of a group, so a bucket needs no copy into one buffer.
void sum_with_nccl(const Call& call) {
  cudaStream_t stream = cuda::stream_of(call);
  const std::lock_guard lock(connection->mutex);
  compare_calls(call, stream);
  check(ncclGroupStart(), "summing");
  ncclResult_t status = ncclSuccess;
  for (size_t i = 0; i < call.outputs().size() && status == ncclSuccess; ++i) {
    const Tensor& total = call.output(i);
    if (total.numel() == 0) continue;
    status = ncclAllReduce(call.input(i + 1).raw_data(), total.raw_data(), total.numel(), type_of(total.dtype()),
                           ncclSum, connection->communicator, stream);
  }
  const ncclResult_t group_status = watched(ncclGroupEnd);  // after a failure too
  check(status, "summing");
  check(group_status, "summing");
  end_sum<<<1, 1, 0, stream>>>(connection->progress);
  cuda::check(cudaGetLastError(), "counting a sum");
}

const Kernel& nccl_kernel = add_kernel(
    "sum_over_ranks",
    {.name = "nccl",
     .device = DeviceType::cuda,
     .accepts = [](const Call& call) { return connection != nullptr && call.device() == connection->device; },
     .scratch = [](const Call& /*call*/) { return sizeof(int64_t); },
     .run = sum_with_nccl,
     .may_overlap = true,
     .is_remote = true});

}  // namespace

std::string identity_of(Device device) {
  if (!device.is_cuda()) return {};
  cudaDeviceProp properties{};
  cuda::check(cudaGetDeviceProperties(&properties, device.index()), "identifying the GPU");
  return {properties.uuid.bytes, sizeof properties.uuid.bytes};
}

void start(Ranks& ranks, Device device) {
  // Connecting late, or registering a graph's buffers, would have ranks talk in a capture, which one may repeat alone.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  setenv("NCCL_GRAPH_REGISTER", "0", 0);
  const gpu::DeviceScope scope(device);
  ncclUniqueId id{};
  if (ranks.rank() == 0) check(ncclGetUniqueId(&id), "starting");
  ranks.broadcast("starting NCCL", std::as_writable_bytes(std::span(&id, 1)));

  void* counts = nullptr;
  cuda::check(cudaHostAlloc(&counts, sizeof(Progress), cudaHostAllocMapped), "allocating the count of sums");
  connection = new Connection;
  connection->device = device;
  connection->ranks = ranks.size();
  connection->progress = new (counts) Progress;
  connection->watchdog.emplace(concat("NCCL on rank ", ranks.rank()), ranks.timeout_seconds(), read_counts,
                               read_failure);
  ncclComm_t made = nullptr;
  check(watched([&] { return ncclCommInitRank(&made, ranks.size(), id, ranks.rank()); }), "starting");
  const std::lock_guard lock(connection->mutex);
  connection->communicator = made;
}

void finish() {
  if (connection == nullptr) return;
  // Not `synchronize`, whose error the Job's destructor could only print: that of a kernel is to fail the process.
  const gpu::DeviceScope scope(connection->device);
  cuda::check(cudaDeviceSynchronize(), "waiting for the last sums");
  connection->watchdog.reset();
}

}  // namespace kiln::detail::nccl
