#pragma once

#include "fusion.h"
#include "kiln/detail/epilogue.h"

/// A formula as the epilogue of a hand-written kernel, its *host*. The formula has no reduction, and its positions are
/// the places of the host's first output, in order. One of its nodes loads that output. Or else a node loads each of
/// the output's gates (see `EpilogueHost::plan_gated`), and the positions are the places of one gate.
///
/// A second formula is the host's load. Its positions are the places of the host's first input, which one of its nodes
/// stands for.
///
/// A host that holds its tiles takes other formulas, which holding.h describes.
namespace kiln::detail {

struct Host {
  Call call;  // with any side sum as its last output
  Savings savings;
  EpiloguePlan plan = {};
  std::optional<int> loaded_node = {};        // that node, if there is a load
  std::vector<rtc::Function> functions = {};  // one for each of the plan's bodies; set by `KernelLoader::load`

  /// Whether the node takes its values from the host.
  bool gives(const Formula::Node& node) const;
  /// How many of the formula's nodes do.
  int count_gates(const Formula& formula) const;
  /// The array of the first of those, where there is one.
  const Formula::Array& first_given(const Formula& formula) const;
};

/// The formula that only loads this output, which must cover its storage.
Formula empty_epilogue(const Tensor& output);

/// The formula with its axes in the order of the places, if it can be this host's epilogue.
std::optional<Formula> as_epilogue(Formula formula, const Host& host);

/// Likewise for the load of a fusion's host. The store of the host's first input comes last.
std::optional<Formula> as_load(Formula formula, const Fusion& fusion);

/// Calls the op that runs a fusion with a host. It is named after the host's, as "fused_linear" is. Its inputs are the
/// host's inputs and outputs, and then those of the formulas, as "fused" has them. On a GPU the first output is left
/// out of both, so it is written only if the formula stores it. So is a first input that a load stands for.
void call_hosted(const Fusion& fusion);

/// For a GPU: a kernel "fused0", "fused1" and so on for each of the plan's bodies, which take the words as their store.
/// Without a host, it is the one kernel of the formulas.
FusedKernel generate_kernel(const Fusion& fusion);

/// For the CPU. `inputs` are the formula's.
Epilogue::Finisher make_finisher(const Formula& formula, const Tensor* inputs);

/// Queues one of those kernels. It exists only in a build with CUDA.
void launch_hosted(const Call& fused, size_t body, const BlockGrid& grid, const void* arguments);

}  // namespace kiln::detail
