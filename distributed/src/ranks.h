#pragma once

#include <span>
#include <string>
#include <thread>
#include <vector>

#include "kiln/dtype.h"
#include "mpi_calls.h"

namespace kiln::detail {

/// What the hosts of a job do together. Each call first meets the other ranks with words for what it is `doing`, so a
/// rank that is missing or doing something else is an Error, never a hang or a mix of messages.
class Ranks {
 public:
  explicit Ranks(double timeout_seconds) : place_(mpi::start()), timeout_seconds_(timeout_seconds) {}

  const mpi::Place& place() const { return place_; }
  int rank() const { return place_.rank; }
  int size() const { return place_.size; }
  double timeout_seconds() const { return timeout_seconds_; }

  void meet(const std::string& doing) { meet(doing, timeout_seconds_); }
  /// Each rank's text.
  std::vector<std::string> gather(const std::string& doing, const std::string& text);
  /// Overwrites the bytes with those of rank 0.
  void broadcast(const std::string& doing, std::span<std::byte> bytes);
  /// Sums f32, f64 or i64 in place.
  void sum(const std::string& doing, void* data, int64_t count, DType dtype);

  /// Whether the job goes on: it has not ended, and no meeting has failed.
  bool is_whole() const { return why_over_.empty(); }
  /// Waits for the others to end too, however long they take.
  void end();
  /// Leaves MPI running, by which the launcher knows at the process's exit that it must stop the others.
  void abandon() { why_over_ = "the Job has ended"; }

 private:
  void meet(const std::string& doing, double seconds);

  mpi::Place place_;
  double timeout_seconds_;
  std::string why_over_;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace kiln::detail
