#pragma once

#include "kiln/device.h"

namespace kiln {

class Stream;
namespace detail {
Stream wrap_stream(Device device, void* handle);
}

/// A queue of work on one device: a cheap handle, valid until the process ends. CPU work runs at once.
class Stream {
 public:
  /// The device's default stream.
  explicit Stream(Device device = {}) : device_(device) {}

  /// A stream that runs beside the default one. They come round from a fixed pool for each GPU.
  static Stream create(Device device);
  /// The stream on which this thread's ops for `device` are queued.
  static Stream current(Device device);

  /// The device whose work it queues.
  Device device() const { return device_; }
  /// The `cudaStream_t`.
  void* handle() const { return handle_; }

  /// Makes later work on this stream wait for what is queued on `other` now. The host does not wait.
  void wait(const Stream& other) const;
  /// Waits for this stream's work, then throws any error that a kernel recorded.
  void synchronize() const;

  friend bool operator==(const Stream&, const Stream&) = default;

 private:
  friend Stream detail::wrap_stream(Device device, void* handle);

  Device device_;
  void* handle_ = nullptr;
};

/// Makes a stream this thread's current one for its device, until the scope ends.
class StreamScope {
 public:
  explicit StreamScope(const Stream& stream);
  ~StreamScope();
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;

 private:
  Stream previous_;
};

}  // namespace kiln
