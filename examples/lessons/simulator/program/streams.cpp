// Streams are queues, and their work runs as late as CUDA allows: only when the host waits for it, and then the newest
// first. So a wait that a program lacks shows as wrong values, as it would on a GPU's worst day.
#include <algorithm>
#include <cmath>
#include <deque>
#include <list>
#include <utility>

#include "simulator/program/program.h"

namespace simulator {

/// A place in a stream: after its first `count` pieces of work.
struct Event {
  Stream* stream = nullptr;
  size_t count = 0;
  bool was_queried = false;
};

struct Stream {
  struct Work {
    std::vector<Event> after;
    std::function<void()> run;  ///< Empty for a mark, such as an event's.
  };

  bool is_blocking = true;  ///< Whether it takes turns with the default stream.
  std::deque<Work> queue = {};
  size_t done = 0;
  size_t newest = 0;  ///< When it was last given work.
  Event end = {};
};

namespace {

struct Streams {
  std::list<Stream> all = {Stream()};  // the default one first
  size_t clock = 0;
};

Stream& stream_of(cudaStream_t handle) { return handle != nullptr ? *handle : the<Streams>().all.front(); }

bool is_reached(const Event& event) { return event.stream == nullptr || event.stream->done >= event.count; }

void reach(const Event& event) {
  while (!is_reached(event)) {
    Stream& stream = *event.stream;
    for (const Event& earlier : stream.queue.front().after) reach(earlier);
    if (stream.queue.front().run) stream.queue.front().run();
    stream.queue.pop_front();
    ++stream.done;
  }
}

/// Goes past the marks that have nothing left to wait for.
void pass_marks(Stream& stream) {
  for (; !stream.queue.empty(); stream.queue.pop_front(), ++stream.done) {
    const Stream::Work& next = stream.queue.front();
    if (next.run || !std::ranges::all_of(next.after, is_reached)) return;
  }
}

/// Queued work is not done when first asked for, but is the next time, so that a loop that polls it ends.
cudaError_t query(Event& event) {
  if (event.stream != nullptr) pass_marks(*event.stream);
  if (std::exchange(event.was_queried, true)) reach(event);
  return is_reached(event) ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace

void enqueue(cudaStream_t stream, std::function<void()> work) {
  Stream& own = stream_of(stream);
  std::vector<Event> after;
  for (const Stream& other : the<Streams>().all) {
    const bool one_is_default = stream == nullptr || &other == &stream_of(nullptr);
    if (&other != &own && one_is_default && own.is_blocking && other.is_blocking) after.push_back(other.end);
  }
  own.queue.push_back({std::move(after), std::move(work)});
  own.end = {&own, own.end.count + 1};
  own.newest = ++the<Streams>().clock;
}

}  // namespace simulator

cudaError_t cudaDeviceSynchronize() {
  std::vector<simulator::Stream*> streams;
  for (simulator::Stream& stream : simulator::the<simulator::Streams>().all) streams.push_back(&stream);
  std::ranges::sort(streams, std::greater(), &simulator::Stream::newest);
  for (const simulator::Stream* stream : streams) simulator::reach(stream->end);
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, cudaStreamDefault); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  *stream = &simulator::the<simulator::Streams>().all.emplace_back();
  (*stream)->is_blocking = flags != cudaStreamNonBlocking;
  return cudaSuccess;
}

// Its work still runs, and events may still name it, so it stays.
cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t stream) { return simulator::query(simulator::stream_of(stream).end); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  simulator::enqueue(stream, {});  // by which the default stream waits for the others
  simulator::reach(simulator::stream_of(stream).end);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  simulator::enqueue(stream, {});
  simulator::stream_of(stream).queue.back().after.push_back(*event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new simulator::Event();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) { return cudaEventCreate(event, flags); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  simulator::enqueue(stream, {});
  *event = simulator::stream_of(stream).end;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return simulator::query(*event); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  simulator::reach(*event);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t /*start*/, cudaEvent_t /*end*/) {
  *milliseconds = NAN;
  return cudaSuccess;
}
