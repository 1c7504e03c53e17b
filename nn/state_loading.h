#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "kiln/state_dict.h"
#include "tensor_names.h"

namespace kiln::optim {
class Optimizer;
}

namespace kiln::detail {

/// Loads entries into any number of parts, all or nothing. Each part first asks for its entries, which notes faults and
/// does all that can run out of memory. Only `commit` changes anything. Where an entry is at fault, a call that reads
/// it returns a stand-in, which is never committed.
class StateLoader {
 public:
  /// Errors start with `function`. The source must outlive the loader.
  StateLoader(std::string function, const StateDict& source) : function_(std::move(function)), source_(source) {}

  /// Promises that nothing else uses the source's tensors, so that `copy` may hand them out as they are.
  void own_source() { owns_source_ = true; }

  /// Goes before the names in later calls.
  void set_prefix(std::string prefix) { prefix_ = std::move(prefix); }

  /// Lets a part ask for its entries.
  template <class Part>
  void add(Part& part) {
    part.stage(*this);
  }

  bool has(const std::string& name) const { return source_.contains(prefix_ + name); }
  /// The entry as it is, of any shape; undefined if there is none.
  Tensor optional(const std::string& name);
  /// A copy of the entry in the dtype, device and layout of `like`, whose shape it must have. Floats may be rounded to
  /// other floats. Any other change of a value, or an overflow, is a fault.
  Tensor copy(const std::string& name, const Tensor& like);
  /// A scalar entry.
  double number(const std::string& name);
  /// A scalar entry that must be a whole number within these bounds.
  int64_t integer(const std::string& name, int64_t least = 0, int64_t most = INT64_MAX);
  /// Notes a fault in an entry's value.
  void reject(const std::string& name, const std::string& why);

  /// Lets entries under the prefix that end so go unread.
  void pass_over(const std::string& ending);

  /// Will copy the entry into `target`. The entries of a tied target must be equal.
  void load(const std::string& name, const Tensor& target);
  void load(const StateDict& targets);
  /// Will copy `values`, which has the dtype and device of `target`, into it.
  void write(const Tensor& target, const Tensor& values) { writes_.emplace_back(target, values); }
  /// Will call `change`, which must not fail.
  void then(std::function<void()> change) { changes_.push_back(std::move(change)); }

  /// Makes all the changes, or throws an error that lists the faults and the entries that nothing asked for.
  void commit();

  /// If set, optimizers find their parameters' state under these names, and not by number.
  const TensorNames* parameter_names = nullptr;
  /// For each optimizer that was added, the number under which each of its groups was saved. Its schedulers read this.
  std::map<const optim::Optimizer*, std::vector<size_t>> saved_groups;

 private:
  Tensor find(const std::string& name, const Shape& shape);

  std::string function_, prefix_;
  const StateDict& source_;
  bool owns_source_ = false;
  std::set<std::string> asked_;
  std::vector<std::string> missing_, misshapen_, invalid_;
  TensorNames targets_;  // of `load`
  std::vector<std::pair<Tensor, Tensor>> writes_;
  std::vector<std::function<void()>> changes_;
};

/// Drops from `targets` each batch norm's "num_batches_tracked" that `source` lacks. Many published weights have none,
/// and PyTorch loads them too.
void drop_absent_batch_counts(StateDict& targets, const StateDict& source);

/// The `load_state_dict` of a part that has a `stage`.
template <class Part>
void load_part(Part& part, const StateDict& source) {
  StateLoader loader("load_state_dict", source);
  loader.add(part);
  loader.commit();
}

}  // namespace kiln::detail
