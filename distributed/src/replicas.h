#pragma once

#include <functional>

#include "kiln/nn/module.h"
#include "ranks.h"

/// What makes the ranks' copies of a model start alike.
namespace kiln::detail {

/// An error on all ranks, which names the first difference, unless their parameters and buffers are of the same kind.
void require_same_model(Ranks& ranks, const nn::Module& model);

/// Gives all ranks the values of rank 0.
void share_weights(Ranks& ranks, const nn::Module& model);

/// Runs `draw` at rank 0's place in the random sequence. Each other rank then goes on with a seed of its own, which
/// follows from that of rank 0; so dropout differs between ranks, and rank 0's state is all that a checkpoint needs.
void with_shared_random_state(Ranks& ranks, const std::string& doing, const std::function<void()>& draw);

}  // namespace kiln::detail
