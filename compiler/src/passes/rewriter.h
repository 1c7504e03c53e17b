#pragma once

#include <functional>
#include <map>
#include <memory_resource>
#include <optional>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "../program.h"
#include "views.h"

namespace kiln::detail {

/// Output `index` of the call at `step`.
struct Producer {
  int step;
  size_t index;
};

/// What a pass sees of a program, and how it changes it. Steps are the calls' places when the pass began; they keep
/// their numbers through every change, and the answers follow the changes. Questions are about a tensor's whole
/// storage, so that no view hides a use.
class Rewriter {
 public:
  explicit Rewriter(Program& program);
  /// Puts the changed list of calls back into the program.
  void finish() &&;
  bool has_changed() const { return has_changed_; }

  int size() const { return static_cast<int>(steps_.size()); }
  /// Null if the step was removed, or replaced by several calls, or if the user forces a kernel of its op. A change to
  /// the step ends the pointer's life.
  const Call* call(int step) const;

  /// The last step before `step` that writes any of the storage; -1 if there is none.
  int last_writer(int step, const Tensor& tensor) const;
  /// The first step after `step` that writes any of the storage; `size()` if there is none.
  int next_writer(int step, const Tensor& tensor) const;
  /// The first step after `step` that reads or writes any of the storage; `size()` if there is none.
  int next_user(int step, const Tensor& tensor) const;
  /// The output that made all that the storage holds before `step`. `tensor` may be any view of it: see `is_same_view`.
  std::optional<Producer> producer(int step, const Tensor& tensor) const;
  /// The later steps that depend on what the storage holds after `step`, in order. Writing in place counts.
  std::vector<int> readers(int step, const Tensor& tensor) const;
  /// The one reader, if there is just one and the storage is not visible.
  std::optional<int> only_reader(int step, const Tensor& tensor) const;
  /// Whether the caller can see the storage: it is an input or an output of the program.
  bool is_visible(const Tensor& tensor) const;
  /// Whether a later step or the caller depends on what the storage holds after `step`.
  bool is_needed(int step, const Tensor& tensor) const;
  /// Whether no step strictly between these two writes the storage.
  bool is_unchanged(const Tensor& tensor, int from, int to) const { return next_writer(from, tensor) >= to; }
  /// Whether no step after this one writes it.
  bool is_left_alone(int step, const Tensor& tensor) const { return next_writer(step, tensor) == size(); }
  /// Whether this is the first step that uses it.
  bool is_new_at(int step, const Tensor& tensor) const { return next_user(-1, tensor) == step; }

  /// Whether both are in the same profile ranges. Only such steps meet, so that a range keeps its own work.
  bool share_ranges(int a, int b) const { return steps_[a].origin.ranges == steps_[b].origin.ranges; }

  /// The last of `steps` (in rising order) at which all of them could run together, with no change to what they or
  /// others read.
  std::optional<int> meeting_place(const std::vector<int>& steps) const;

  /// Replaces `steps` (in any order) by the ops that `body` calls, at their meeting place. `body` returns a tensor for
  /// each of `old`, which takes its place: at no cost if it is new and has the same layout, else through a copy.
  /// An undefined one of `old` is skipped.
  ///
  /// It changes nothing and returns false if the steps cannot meet, or if they write something needed that the new
  /// calls do not. `body` runs without the tape and autocast, and may keep tensors that it makes for a later `replace`.
  /// If it reads a tensor that none of the steps read, the pass must know that this holds the right value there.
  bool replace(std::vector<int> steps, TensorList old, const std::function<TensorList()>& body);
  /// The same, for a `body` whose ops write the old tensors themselves.
  bool replace(std::vector<int> steps, const std::function<void()>& body);

  /// Drops a step, unchecked.
  void remove(int step);
  /// Drops a step whose one write, `made`, has the bytes that `equal` holds there, so that its readers read that. Both
  /// must cover their storages. It changes nothing and returns false if either is written too soon, or `made` is
  /// visible.
  bool bypass(int step, const Tensor& made, const Tensor& equal);
  /// Puts another call in place of a step's, unchecked.
  void change(int step, Call call);
  /// Gives each operand of a step that lies in `from`'s storage the same layout over `to`'s, unchecked.
  void redirect(int step, const Tensor& from, const Tensor& to);
  /// Takes a temporary out of the plan's memory, and gives it its own for the program's life.
  void make_permanent(const Tensor& tensor);
  /// Takes a temporary out of the plan's memory, as one of the program's `weight_copies`.
  void keep(const WeightCopy& copy);
  /// Notes, for `explain`, that a replaced step also does the work of a call of `op`.
  void credit(int step, const Op& op) { steps_[step].origin.fused.push_back(&op); }
  /// The same for the work of an earlier step.
  void credit(int step, int earlier);
  /// Runs a step again just before `reader`, into new storage, which that and later steps read instead. No later step
  /// may write its output.
  void repeat(int step, int reader);

 private:
  struct Step {
    std::vector<Call> calls;
    Origin origin;
  };
  struct Uses {
    explicit Uses(std::pmr::memory_resource* memory) : steps(memory), writers(memory) {}

    std::pmr::map<int, bool> steps;  // whether each depends on what the storage held before it
    std::pmr::set<int> writers;
  };

  const Uses& uses_of(const Tensor& tensor) const;
  void index(int step);
  void unindex(int step);
  bool loses_a_value(const std::vector<int>& steps, const std::vector<Call>& calls) const;
  Origin merged_origin(const std::vector<int>& steps) const;

  Program& program_;
  std::vector<Step> steps_;
  bool has_changed_ = false;
  std::pmr::monotonic_buffer_resource memory_;  // the index has several small nodes for each call
  std::pmr::unordered_map<const Storage*, Uses> uses_{&memory_};
  std::pmr::unordered_set<const Storage*> hidden_{&memory_};  // temporaries that only calls reach
  std::unordered_set<const Storage*> permanent_;
};

/// Calls `run(pass, rewriter)` for each pass. Most change nothing, and making the index costs more than they do.
template <class Pass, size_t count, class Run>
void run_in_turn(Program& program, const Pass (&passes)[count], const Run& run) {
  for (const Pass* pass = passes; pass != passes + count;) {
    Rewriter rewriter(program);
    while (pass != passes + count && !rewriter.has_changed()) run(*pass++, rewriter);
    std::move(rewriter).finish();
  }
}

}  // namespace kiln::detail
