#pragma once

#include <memory>
#include <optional>
#include <unordered_set>
#include <vector>

#include "blueprint.h"
#include "boundary.h"

namespace kiln::detail {

/// Launches a program's calls: as one CUDA graph if all are on one GPU, else one by one. An observer that needs each
/// launch on its own gets them one by one too.
class Executor {
 public:
  Executor(Program& program, const Blueprint& blueprint, const Boundary& boundary, std::optional<Device> gpu);

  /// Makes the graph, if there is to be one, for the memory that the tensors have now.
  void capture();
  /// Orders the current streams after those of the last run, whose memory the next is about to reuse.
  void take_current_streams();
  void run();

  /// The device of the graph, without which the rest must not be called.
  std::optional<Device> graph_device() const { return gpu_; }
  std::unique_ptr<gpu::LaneGraph> make_graph(const Schedule& schedule);
  void launch(size_t call, const Stream& stream, int lane);

 private:
  void run_observed();

  Program& program_;
  const Blueprint& blueprint_;
  const Boundary& boundary_;
  std::optional<Device> gpu_;
  std::unordered_set<const Storage*> used_;
  std::vector<Stream> streams_;  // one for each device: where the last run went
  Tensor tickets_;
  std::unique_ptr<gpu::LaneGraph> graph_;
};

/// Launches one call on the current stream of its device.
void launch_alone(Call& call);

/// Shows a program's calls to the observers, each inside the profile ranges that the step's own code had begun.
class ObservedLaunches {
 public:
  ObservedLaunches() = default;
  ~ObservedLaunches() { end_all_but(0); }
  ObservedLaunches(const ObservedLaunches&) = delete;
  ObservedLaunches& operator=(const ObservedLaunches&) = delete;

  void launch(const Call& call, const Origin& origin, const std::function<void()>& run);

 private:
  void end_all_but(size_t count);

  Ranges open_;
};

}  // namespace kiln::detail
