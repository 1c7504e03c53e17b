#pragma once

#include <memory_resource>
#include <unordered_map>

#include "kiln/detail/trace.h"
#include "recording.h"

namespace kiln::detail {

/// Writes down a step's calls while its host code runs. That code works on the caller's own tensors, gradients and
/// tape; only the tensors that it makes have no memory yet.
class Recorder : public Tracer {
 public:
  /// How long a recording's lists grew. The next one will probably need as much.
  struct Room {
    size_t words = 0, contexts = 0, made = 0, spans = 0;
  };

  Recorder(std::shared_ptr<RuleCompiler> rule_compiler, const Room& room);
  Room room() const {
    return {recording_.words.size(), recording_.contexts.size(), recording_.made.size(), spans_.size()};
  }

  /// Runs the host code, and ends the recording.
  TensorList record(const std::function<TensorList()>& step);
  Recording& recording() { return recording_; }

  /// Says that the next call will probably bring another tensor in this one's place.
  void expect_to_move(const Tensor& tensor);
  /// Lets go of the gradients that the step replaced, which a failure can then no longer bring back.
  void drop_old_gradients();
  /// After a failure: puts back the gradients, and runs what was given to `on_failure`.
  void undo();
  /// After a failure before any launch: gives the tensors that the host code kept their values, as far as that changes
  /// no older tensor.
  void rescue_kept_tensors() noexcept;

  void adopt(const std::shared_ptr<Storage>& storage) override;
  bool defer(const Call& call) override;
  Draw next_draw(Device device) override;
  long references_to(const Storage& storage) const override;
  Tensor read_grad(const Tensor& leaf) override;
  void write_grad(const Tensor& leaf, const Tensor& gradient) override;
  void add_constant(const Tensor& tensor) override { expect_to_move(tensor); }
  void on_failure(const std::function<void()>& undo) override { undos_.push_back(undo); }
  void note_new_history(const Tensor& tensor) override;

 protected:
  bool is_made_here(const Storage& storage) const;
  void set_fate(const Tensor& tensor, Recording::Fate fate);
  /// Runs last inside the trace, and may change the results.
  virtual void settle(TensorList& results);

 private:
  struct Outside {
    Input whole;
    int last_span = -1;
    bool is_likely_to_move = false;
  };
  struct Span {
    size_t outside, begin, bytes;
    int previous;  // of the same storage
    std::shared_ptr<const Layout> gaps;
    uint64_t fingerprint;
  };
  struct OldGradient {
    std::weak_ptr<TensorImpl> leaf;
    std::shared_ptr<TensorImpl> gradient;
  };

  void add_context();
  void add_operand(const Tensor& tensor, bool is_written);
  void add_attributes(const Call& call);
  size_t span_of(const TensorImpl& tensor, bool is_written);
  void finish();
  void check_borrowed_memory() const;
  void find_inputs();
  void find_outputs();

  Recording recording_;
  uint64_t first_entry_ = 0;
  std::vector<Outside> outsides_;
  std::vector<Span> spans_;  // one for each region
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_map<const Storage*, size_t> outside_of_{&memory_};
  std::vector<const Storage*> moving_;
  std::vector<OldGradient> old_gradients_;
  std::vector<std::function<void()>> undos_;
};

/// Detaches each result of a call whose backward pass has run already. `first_entry` is the number that the tape had
/// reached when the call began.
void detach_spent(const TensorList& results, uint64_t first_entry);

}  // namespace kiln::detail
