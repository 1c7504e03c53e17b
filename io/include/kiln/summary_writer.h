#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "kiln/tensor.h"

namespace kiln {

/// Options of `SummaryWriter`.
struct SummaryWriterOptions {
  std::optional<int64_t> purge_step = {};  ///< Replace at once all that earlier runs logged from this step on.
  bool events = true;                      ///< With false, only the CSV file is written, which needs no library.
};

/// A log of numbers and pictures by tag and step, in a folder: event files for TensorBoard, and the numbers in
/// "scalars.csv" too. A tensor is logged with the values that it has at the call, and the host does not wait for a
/// GPU. A run that resumes opens the same folder. Its first point of each tag replaces what earlier runs logged for
/// that tag from that step on, and those points move to the subfolder "replaced". Any thread may use it.
class SummaryWriter {
 public:
  /// Makes the folder if there is none. An error if `events` is set and `can_write_events` is false.
  explicit SummaryWriter(const std::string& log_dir, const SummaryWriterOptions& options = {});
  /// Closes the log, and prints to standard error if that fails.
  ~SummaryWriter();
  SummaryWriter(SummaryWriter&& other) noexcept;
  SummaryWriter& operator=(SummaryWriter&& other) noexcept;

  /// Whether kiln was built with the libraries that event files need: protobuf and ISA-L.
  static bool can_write_events();

  /// Logs a number. The tag is any text in UTF-8, such as "loss/train".
  void add_scalar(const std::string& tag, double scalar_value, int64_t global_step);
  /// Logs the only element of a tensor, of any dtype and on any device.
  void add_scalar(const std::string& tag, const Tensor& scalar_value, int64_t global_step);
  /// Logs a picture as `io::save_image` takes it: [channels, height, width] or a batch, of u8 or floats from 0 to 1.
  void add_image(const std::string& tag, const Tensor& img_tensor, int64_t global_step);

  /// Waits until all that was logged is on the disk. If a write fails, this or the next call is an error, and the
  /// points are kept for another try.
  void flush();
  /// Flushes. To log more afterwards is an error.
  void close();

 private:
  class State;
  State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace kiln
