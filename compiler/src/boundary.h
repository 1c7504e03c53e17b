#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kiln/detail/lane_graph.h"
#include "program.h"

namespace kiln::detail {

/// The copies into and out of a plan. A graph makes those of whole runs of bytes itself, with one kernel at each end;
/// any other is queued before the replay or after it. None raises a version, for the host code has done that.
class Boundary {
 public:
  Boundary(const Program& program, std::optional<Device> gpu);

  /// Copies the loaded inputs and the words in, or tells the graph to, and tells the graph where to copy out.
  void load(const Binding& binding, RandomState random, bool is_in_graph);
  /// After the replay: copies out what the graph has not.
  void store(const Binding& binding) const;
  /// Has the graph copy nothing.
  void clear();

  /// The loads, then the stores.
  std::span<const gpu::Transfer> transfers() const { return transfers_; }
  std::span<const gpu::Transfer> loads() const { return transfers().first(load_count_); }
  std::span<const gpu::Transfer> stores() const { return transfers().subspan(load_count_); }

 private:
  template <class Visit>
  void for_each_store(const Binding& binding, const Visit& visit) const;

  const Program& program_;
  std::vector<gpu::Transfer> transfers_;  // one of no bytes is not the graph's to make
  size_t load_count_;
};

}  // namespace kiln::detail
