#pragma once

#include <map>
#include <memory>
#include <set>

#include "../formula/fusion.h"
#include "rewriter.h"

namespace kiln::detail {

/// The steps of a program as formulas, while they are being fused.
class Formulas {
 public:
  /// Calls of the `refused` ops have no formula, nor those on a device for which the loader can make no kernel.
  Formulas(Rewriter& rewriter, const std::set<const Op*>& refused, const KernelLoader& loader);

  /// The loader's reason, if that has cost a call its formula.
  const std::string& why_unavailable() const { return why_unavailable_; }

  /// Null unless the step is one formula, which can be fused on its device.
  const Formula* at(int step) const;
  /// Replaces the steps, given in rising order, by one launch of `formulas`. Returns its step, if they can meet.
  std::optional<int> fuse(const std::vector<int>& steps, std::vector<Formula> formulas);
  /// The same, where `body` calls the fusion among other ops and gives tensors for `old`, as in `Rewriter::replace`.
  std::optional<int> fuse(const std::vector<int>& steps, const TensorList& old,
                          const std::function<TensorList(Fusion&)>& body);
  /// Those that the program calls.
  std::vector<std::shared_ptr<Fusion>> fusions() const;

 private:
  Rewriter& rewriter_;
  std::string why_unavailable_;
  std::map<int, Formula> traced_;
  std::map<int, std::shared_ptr<Fusion>> fused_;
};

/// Joins each formula with those that wrote what it reads, and drops the stores that nothing else needs.
void fuse_chains(const Rewriter& rewriter, Formulas& formulas);

/// Joins formulas that stand close together and read the same large array, so that it is read once.
void fuse_siblings(const Rewriter& rewriter, Formulas& formulas);

/// Has a formula add up most of a sum down the columns of its large result, such as a bias's gradient.
void fold_column_sums(const Rewriter& rewriter, Formulas& formulas);

/// Gathers small casts that do not depend on each other.
void batch_casts(const Rewriter& rewriter, Formulas& formulas);

/// Gathers the increments of counters, such as those of batch norms.
void batch_counters(const Rewriter& rewriter, Formulas& formulas);

/// Runs all those, and loads their kernels. It comes last, since no pattern matches a fused call. What has no kernel
/// stays unfused, with a note in the program.
void fuse_elementwise(Program& program, const KernelLoader& loader);

}  // namespace kiln::detail
