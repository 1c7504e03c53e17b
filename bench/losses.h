#pragma once

#include <vector>

namespace bench {

/// The loss at each step of a training run.
using Losses = std::vector<double>;

/// For so many steps, two runs that round differently still agree step by step, unless the loss spikes. A spike
/// magnifies rounding: three steps after its first, `resnet9`'s eager loss on a CPU is 2.27 in f32 and 2.65 in bf16.
constexpr int close_steps = 20;
/// How far two runs may part, as a share of `chance`: the loss of a model that gives each class the same probability.
constexpr double loss_tolerance = 0.02;

/// Throws unless the losses start at chance or somewhat above, match the eager ones for `close_steps` or up to a
/// spike, stay finite, and fall.
void check_losses(const Losses& losses, const Losses& eager, double chance);

/// Throws unless the two are the same, bit for bit.
void check_repeat(const Losses& losses, const Losses& again);

/// The largest difference at one step.
double largest_gap(const Losses& a, const Losses& b);

/// The most by which either run's best loss so far is above what the other had reached in four fifths of the steps.
/// Rounding moves the spikes and sudden falls of a long run by some steps. That makes gaps, but no drift.
double drift(const Losses& a, const Losses& b);

}  // namespace bench
