// The program's steps, as kernels of kiln's ops.
#pragma once

#include <optional>
#include <vector>

#include "harness/step.h"
#include "kiln/kernel/op.h"
#include "simulator/counts.h"

namespace lesson {

const std::vector<Step>& all_steps();
Build build();

/// Where the steps run: the GPU, or the CPU for the simulator.
kiln::Device device();

/// How the simulator runs the steps that follow.
struct Simulation {
  simulator::Counts* counts = nullptr;
  /// Left out: each launch takes its blocks in another order, if the step claims not to mind.
  std::optional<unsigned> block_order = {};
};
Simulation& simulation();

/// Output 0 of the sample's call by this step, or nothing if the step does not accept it.
std::optional<kiln::Tensor> run_step(const Step& step, const kiln::Sample& sample);

/// The simulator's first report since this was last called, or "".
std::string take_fault();

}  // namespace lesson
