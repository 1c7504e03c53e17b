#pragma once

#include <map>
#include <memory>
#include <set>

#include "../formula/epilogue.h"
#include "rewriter.h"

namespace kiln::detail {

/// Steps that are further apart than this lie in different layers, or passes, and what one keeps for the other adds to
/// the peak of memory. Less than `much_memory` does not count.
inline constexpr int far_apart = 48;
inline constexpr size_t much_memory = size_t{1} << 20;

/// The steps of a program as formulas, while they are being fused.
class Formulas {
 public:
  /// Calls of the `refused` ops have no formulas, nor those on a device for which the loader can make no kernel.
  Formulas(const std::set<const Op*>& refused, const KernelLoader& loader) : refused_(refused), loader_(loader) {}

  /// Whether kernels can be generated for a call's device.
  bool is_available(const Call& call);
  /// The loader's reason, if that has cost a call its formulas.
  const std::string& why_unavailable() const { return why_unavailable_; }

  /// None unless the step can be fused.
  FormulaList at(const Rewriter& rewriter, int step);
  /// Replaces the steps, given in rising order, by one launch of `formulas`. Returns its step, if they can meet.
  std::optional<int> fuse(Rewriter& rewriter, const std::vector<int>& steps, FormulaList formulas);
  /// Calls the op that runs these, as the body of `Rewriter::replace` may.
  void call(FormulaList formulas, std::shared_ptr<Host> host = {});
  /// Those that the program calls.
  std::vector<std::shared_ptr<Fusion>> fusions_in(const Program& program) const;

 private:
  const std::set<const Op*>& refused_;
  const KernelLoader& loader_;
  std::map<DeviceType, std::string> obstacles_;  // asked once, since looking for a missing NVRTC is slow
  std::string why_unavailable_;
  std::map<const Fusion*, std::shared_ptr<Fusion>> fusions_;
};

/// Simplifies the formulas, drops those that store nothing, and tells whether one kernel can run the rest.
bool settle(FormulaList& formulas);

// channel_norms.cpp
/// Writes `batch_norm`, `group_norm` and their gradients in ops that fuse, apart from the pass that finds the
/// statistics.
void expand_channel_norms(Rewriter& rewriter, Formulas& formulas);

// expand_pooling.cpp
/// Writes a pooling of small windows in ops that fuse, if what makes its input fuses.
void expand_pooling(Rewriter& rewriter, Formulas& formulas);
/// The same for its gradient and what reads that. It runs once the pooling is one launch, or the ops that number the
/// winning taps would move into the backward pass, and keep a mask for each tap until then.
void expand_unpooling(Rewriter& rewriter, Formulas& formulas);

// join_formulas.cpp: each of these makes a change only where `estimate_seconds` says that it pays.
/// Joins each launch with those that wrote what it reads: first where nothing else needs that, then where something
/// does. It also joins launches that stand close together and read the same array.
void join_formulas(Rewriter& rewriter, Formulas& formulas);
/// Has readers compute a value again, in place of loading it, and drops the stores that nothing then needs.
void recompute_values(Rewriter& rewriter, Formulas& formulas);

// epilogues.cpp
/// The call at a step that could take an epilogue, or that has one which only stores the output.
struct Candidate {
  const EpilogueHost* offer;
  Host host;
};
std::optional<Candidate> candidate_at(const Rewriter& rewriter, Formulas& formulas, int step);
/// Has a hand-written kernel take a sum of its input on the way, as a weight's gradient does its bias's.
void take_side_sums(Rewriter& rewriter, Formulas& formulas);
/// Has the kernel that wrote these images find their moments (see `EpilogueHost`). Undefined if it cannot.
Tensor take_moments(Rewriter& rewriter, Formulas& formulas, int reader, const Tensor& images);
/// Gives such a kernel, as its epilogue, a formula that reads its output position by position.
void take_epilogues(Rewriter& rewriter, Formulas& formulas);
/// Gives one that has an epilogue, as its load, the formula that makes its first input.
void take_loads(Rewriter& rewriter, Formulas& formulas);

// held_readers.cpp
/// Gives a kernel that can hold its tiles the formulas that read several columns of its output together.
void take_held_readers(Rewriter& rewriter, Formulas& formulas);

// batch_formulas.cpp
/// Gathers small launches that do not depend on each other: casts, counters, and the sums of a total's parts.
void batch_formulas(Rewriter& rewriter, Formulas& formulas);

/// The line of NVRTC's log that names its first error, or else the first line.
std::string gist_of(const std::string& reason);

/// Runs all those, and loads their kernels. It comes last, since no pattern matches a fused call. What has no kernel
/// stays unfused, with a note in the program.
void fuse(Program& program, const KernelLoader& loader);

}  // namespace kiln::detail
