#pragma once

#include <functional>
#include <vector>

#include "job_state.h"
#include "kiln/hooks.h"

namespace kiln::detail {

/// Sums the parameters' gradients over the ranks, while one backward pass is finding them.
///
/// The buckets take the parameters from the last to the first, which is roughly the order in which their gradients
/// come. They are sent strictly in turn, so that the ranks agree even where their passes differ.
class Buckets {
 public:
  /// The parameters require gradients. All ranks must give the same `label`.
  Buckets(JobState& job, const TensorList& parameters, size_t bucket_bytes, uint32_t label);
  ~Buckets();
  Buckets(const Buckets&) = delete;
  Buckets& operator=(const Buckets&) = delete;

  /// Runs the pass, and returns each parameter's sum, lying as the parameter does; undefined if no rank had a gradient.
  TensorList sum_during(const std::function<void()>& backward);

 private:
  struct Slot {
    Tensor parameter;
    size_t bucket;
    Tensor gradient = {};  // this rank's, and once the bucket is sent, the sum
    bool has_arrived = false;
    HookHandle hook = {};
  };
  struct Bucket {
    std::vector<size_t> slots;
    size_t bytes = 0;
    size_t arrivals = 0;
  };

  void arrive(Slot& slot, const Tensor& gradient);
  void send(const Bucket& bucket);
  void drop_unused();

  JobState& job_;
  uint32_t label_;
  bool is_traced_;
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
  size_t sent_ = 0;
  bool uses_side_stream_ = false;
};

}  // namespace kiln::detail
