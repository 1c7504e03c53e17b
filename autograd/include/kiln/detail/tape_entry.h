#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kiln/detail/recycling.h"
#include "kiln/kernel/backward.h"

namespace kiln::detail {

class Recomputation;
class RuleCompiler;

/// Where a gradient goes: to an output of an earlier entry, to a leaf, or nowhere.
struct Edge {
  std::shared_ptr<TapeEntry> entry;
  int output = 0;
  Tensor leaf;

  static Edge to(const Tensor& tensor);
};

/// One recorded call. Its results own it, and it owns the entries of its inputs.
class TapeEntry {
 public:
  /// What is known of an input or output that is not kept.
  struct Info {
    bool defined = false;
    Shape shape;
    DType dtype = DType::f32;
    Device device;
  };

  /// A tensor that the rule reads, and where and how it was when the entry was made.
  struct Kept {
    bool is_output;
    size_t index;
    Tensor tensor;  // an output is kept detached, or it would own its own entry
    const Storage* storage;
    uint64_t version;
    uint64_t fingerprint;  // 0 if none was taken

    bool is_intact() const;
  };

  /// The tape's hook: makes an entry for `call` and hands it to the floating outputs.
  static void record(const Call& call) { record_as(call, nullptr); }
  /// The same with `keeps` and `backward` from `own_rules`, if that is not null, in place of the op's.
  static void record_as(const Call& call, std::shared_ptr<const OpRecord> own_rules);

  TapeEntry(const Call& call, std::shared_ptr<const OpRecord> own_rules);
  ~TapeEntry();
  TapeEntry(const TapeEntry&) = delete;
  TapeEntry& operator=(const TapeEntry&) = delete;

  const Op& op() const { return *op_; }
  const Attrs& attrs() const { return attrs_; }
  /// Entries are numbered as they are made, so an entry's number is above those of its inputs.
  uint64_t number() const { return number_; }
  static uint64_t next_number();
  /// Not null if a compiled function made the entry, and then the same for all entries of that call.
  RuleCompiler* rule_compiler() const { return rule_compiler_.get(); }
  bool has_own_rules() const { return own_rules_ != nullptr; }
  const RecycledVector<Edge>& edges() const { return edges_; }
  size_t output_count() const { return infos_.size() - edges_.size(); }
  bool has_input(size_t i) const { return i < edges_.size() && infos_[i].defined; }
  const Info& input_info(size_t i) const;
  const Info& output_info(size_t i) const;
  /// The path of the module that made the call; may be empty.
  const std::string& module() const { return module_; }
  const RecycledVector<Kept>& all_kept() const { return kept_; }
  /// Whether a backward pass freed tensors that it kept.
  bool is_released() const { return released_; }
  /// Whether that is so, or a pass that retained nothing started from this entry.
  bool is_spent() const { return released_ || is_spent_; }
  void mark_spent() { is_spent_ = true; }

  /// The hooks of an output, or null. They are here because a result may be gone before its gradient arrives.
  const GradHooks* hooks(size_t output) const { return output < hooks_.size() ? hooks_[output].get() : nullptr; }
  std::shared_ptr<GradHooks>& hook_slot(size_t output);

  /// Runs the rule, and returns a gradient or an undefined tensor for each input, checked and in the input's dtype.
  static TensorList apply(const std::shared_ptr<TapeEntry>& entry, const TensorList& grads,
                          const std::vector<bool>& needed);

  /// Frees the kept tensors.
  void release();

 private:
  friend class kiln::Backward;
  friend class Recomputation;

  const Tensor& kept(bool is_output, size_t index) const;
  const OpRecord& rules() const { return own_rules_ != nullptr ? *own_rules_ : op_->record(); }
  TensorList run_rule(const Backward& backward) const;
  static uint64_t output_bit(size_t i) { return i < 64 ? uint64_t{1} << i : 0; }

  std::shared_ptr<const OpRecord> own_rules_;
  const Op* op_;
  Attrs attrs_;
  std::string module_;
  uint64_t number_;
  std::shared_ptr<RuleCompiler> rule_compiler_;
  std::shared_ptr<Recomputation> recomputation_;  // while that has yet to bring back the kept tensors
  bool is_spent_ = false;
  bool released_ = false;
  RecycledVector<Edge> edges_;
  RecycledVector<Info> infos_;  // the inputs, then the outputs
  RecycledVector<Kept> kept_;
  std::vector<std::shared_ptr<GradHooks>> hooks_;  // by output; empty until one is registered
};

/// The entries from number `first` on that the outputs came from, in the order in which they were made.
std::vector<std::shared_ptr<TapeEntry>> entries_behind(const TensorList& outputs, uint64_t first = 0);

}  // namespace kiln::detail
