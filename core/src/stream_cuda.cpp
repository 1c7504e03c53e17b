#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "kiln/detail/lending.h"
#include "kiln/kernel/index_error.h"
#include "runtime_cuda.h"

namespace kiln::detail::gpu {
namespace {

constinit std::atomic<int64_t> synchronizations = 0;
constinit std::atomic<IndexErrorRecord*> error_record = nullptr;
constinit thread_local bool capturing = false;

void after_synchronization() {
  count_synchronization();
  if (IndexErrorRecord* record = error_record.load()) throw_if_recorded(*record);
}

// Registered after CUDA has started, and so run before it shuts down.
void report_index_error_at_exit() {
  IndexErrorRecord* const record = error_record.load();
  if (record == nullptr) return;
  try {
    for (int index = 0; index < max_devices; ++index) {
      if (is_in_use(index)) wait_quietly(Device::cuda(index));
    }
    throw_if_recorded(*record);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kiln: a GPU kernel met an error that the program did not see: %s\n", error.what());
    // glibc goes on with the other handlers, so files are still flushed, and ends with this status.
    std::exit(EXIT_FAILURE);  // NOLINT(concurrency-mt-unsafe): the process is exiting already
  }
}

// Zeroed on a stream of its own, because the stream that wants them may be capturing.
unsigned* make_tickets(Device device) {
  const DeviceScope scope(device);
  const Owned<cudaStream_t, cudaStreamDestroy> setup(static_cast<cudaStream_t>(create_stream(device)));
  constexpr size_t bytes = Call::ticket_count * sizeof(unsigned);
  void* counters = nullptr;
  with_room([&] { check(cudaMalloc(&counters, bytes), "allocating counters"); });
  check(cudaMemsetAsync(counters, 0, bytes, setup.get()), "zeroing counters");
  check(cudaStreamSynchronize(setup.get()), "zeroing counters");
  return static_cast<unsigned*>(counters);
}

}  // namespace

constinit std::mutex capture_mutex;

bool is_capturing() { return capturing; }

cudaError_t wait_for_device() {
  require(!capturing, "a kernel must not wait for the GPU, since a CUDA graph cannot capture that");
  const std::lock_guard lock(capture_mutex);
  return cudaDeviceSynchronize();
}

RecordedGraph record(const Stream& stream, const std::function<void(const Stream&)>& queue_work) {
  // Relaxed mode lets a kernel's first launch allocate, as `tickets` and `index_error_record` do.
  check(cudaStreamBeginCapture(handle_of(stream), cudaStreamCaptureModeRelaxed), "beginning a graph capture");
  cudaGraph_t graph = nullptr;
  capturing = true;
  try {
    queue_work(stream);
  } catch (...) {
    capturing = false;
    ignore(cudaStreamEndCapture(handle_of(stream), &graph));
    const RecordedGraph discarded(graph);
    throw;
  }
  capturing = false;
  check(cudaStreamEndCapture(handle_of(stream), &graph), "ending a graph capture");
  return RecordedGraph(graph);
}

Event mark(cudaStream_t stream) {
  cudaEvent_t made = nullptr;
  check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "making an event");
  Event event(made);
  check(cudaEventRecord(made, stream), "recording an event");
  return event;
}

void* create_stream(Device device) {
  const DeviceScope scope(device);
  cudaStream_t stream = nullptr;
  with_room([&] { check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream"); });
  return stream;
}

void make_wait(const Stream& waiting, const Stream& other) {
  const DeviceScope of_event(other.device());
  const Event event = mark(handle_of(other));
  const DeviceScope of_wait(waiting.device());
  check(cudaStreamWaitEvent(handle_of(waiting), event.get(), 0), "ordering two streams");
}

void synchronize(const Stream& stream) {
  if (!is_in_use(stream.device().index())) return;
  const DeviceScope scope(stream.device());
  check(cudaStreamSynchronize(handle_of(stream)), "waiting for a stream");
  after_synchronization();
}

void synchronize_all() {
  bool waited = false;
  for (int index = 0; index < max_devices; ++index) {
    if (!is_in_use(index)) continue;
    const DeviceScope scope(Device::cuda(index));
    check(wait_for_device(), "waiting for the GPU");
    waited = true;
  }
  if (waited) after_synchronization();
}

void throw_index_error_if_any() {
  IndexErrorRecord* const record = error_record.load();
  if (record == nullptr || std::atomic_ref(record->complete).load() == 0 || capturing) return;
  synchronize_all();  // or the kernels that are still queued would report the same fault again
}

void count_synchronization() { synchronizations.fetch_add(1, std::memory_order_relaxed); }

int64_t synchronization_count() { return synchronizations.load(std::memory_order_relaxed); }

IndexErrorRecord* index_error_record() {
  static IndexErrorRecord* const made = [] {
    const DeviceScope scope;
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, sizeof(IndexErrorRecord), cudaHostAllocPortable | cudaHostAllocMapped),
          "allocating the record of index errors");
    pthread_atfork(nullptr, nullptr, [] { error_record = nullptr; });  // a child has no pinned memory
    std::atexit(report_index_error_at_exit);
    return error_record = new (memory) IndexErrorRecord{};
  }();
  return made;
}

unsigned* tickets(const Stream& stream) {
  static constinit std::mutex mutex;
  static auto* const of_stream = new std::map<std::pair<int, void*>, unsigned*>;
  const std::pair key(stream.device().index(), stream.handle());
  std::unique_lock lock(mutex);
  if (const auto found = of_stream->find(key); found != of_stream->end()) return found->second;
  lock.unlock();
  unsigned* const made = make_tickets(stream.device());
  lock.lock();
  return of_stream->emplace(key, made).first->second;
}

}  // namespace kiln::detail::gpu

void kiln::detail::wait_quietly(Device gpu) noexcept {
  if (!gpu::is_in_use(gpu.index())) return;
  try {
    const gpu::DeviceScope scope(gpu);
    gpu::ignore(gpu::wait_for_device());
    gpu::count_synchronization();
  } catch (const std::exception&) {
    return;  // the driver has shut down, or this thread is capturing: neither can wait
  }
}
