#pragma once

#include <deque>
#include <memory>
#include <unordered_map>
#include <vector>

#include "kiln/detail/trace.h"
#include "kiln/onnx.h"
#include "rules.h"

namespace kiln::exporter {

/// The model cannot be exported, where any other error of a trace says that it cannot be called so.
class Refusal : public Error {
 public:
  using Error::Error;
};

/// What is exported.
struct Subject {
  detail::PlanCache::Function function;
  TensorList examples;
  std::vector<nn::NamedTensor> weights;
};

/// Turns one call of a function into a graph. A graph has neither views nor writes, so each tensor stands for the node
/// that has its elements at the moment. A write gives the whole storage a new node, and its views are then made again.
class GraphTracer final : public detail::ExportTracer {
 public:
  /// Calls the function on stand-ins of these shapes. `counts` says how many elements each `nonzero` is to find, and
  /// grows if it is too short.
  static Graph trace(const Subject& subject, const std::vector<Shape>& shapes, std::vector<int64_t>& counts);
  static GraphTracer& current() { return static_cast<GraphTracer&>(*detail::export_tracer()); }

  /// The node that has the tensor's elements now.
  int read(const Tensor& tensor);
  /// Adds a node, and gives a tensor that stands for it.
  Tensor add_value(Node value);
  Node& at(int index) { return graph_.nodes[index]; }
  int64_t count_nonzero(const Tensor& x);
  void note_replaced(const std::string& name, const Tensor& old);

  void adopt(const std::shared_ptr<detail::Storage>& storage) override;
  void add_constant(const Tensor& tensor) override;
  void observe(const Tensor& tensor) override;
  bool defer(const Call& call) override;
  void add_views(const Call& call) override;
  void note_bounds(int64_t start, int64_t stop) override { bounds_.emplace(start, stop); }
  const Op& whole_op(std::string_view function) override { return exporter::whole_op(function); }
  [[noreturn]] void forbid(const char* function) override;
  Draw next_draw(Device /*device*/) override { return {}; }
  Tensor read_grad(const Tensor& leaf) override;
  void write_grad(const Tensor& leaf, const Tensor& gradient) override;

 private:
  static constexpr int unset = -1, withheld = -2;

  /// A tensor that the function has used.
  struct Place {
    Tensor tensor;
    int node = unset;
    std::shared_ptr<const Call> call = {};  ///< Of a view: what made it.
    size_t view = 0;
    std::optional<std::pair<int64_t, int64_t>> bounds = {};
    int writes_seen = 0;
  };
  struct Memory {
    std::shared_ptr<detail::Storage> storage;
    bool is_own = false;              ///< Whether the function made it, or got it as an input.
    std::vector<Place*> places = {};  ///< If it is, the first has all its elements.
    Place* last_detached = nullptr;
    int writes = 0;
  };
  class Translating;

  GraphTracer(const Subject& subject, std::vector<int64_t>& counts) : subject_(subject), counts_(counts) {}

  [[noreturn]] void refuse(const std::string& reason);
  int add_node(Node value);
  int cast(int value, DType dtype);
  Memory& memory_of(const Tensor& tensor);
  Place& add_place(Place place);
  Place& place_of(const Tensor& tensor);
  std::string name_of(const Tensor& weight) const;
  int read_constant(const Tensor& tensor);
  Results apply(Site site);
  Tensor view_of(const Place& place, const Tensor& source);
  Tensor same_view_of(const Place& place, const Tensor& whole);
  void write(const Tensor& target, const Tensor& value);
  Tensor add_input(const Tensor& example, const Shape& shape, int input);

  const Subject& subject_;
  std::vector<int64_t>& counts_;
  std::vector<int> counted_;  // the nodes that those counts are of
  Graph graph_;
  std::deque<Place> places_;
  std::unordered_map<const detail::TensorImpl*, Place*> place_of_;
  std::unordered_map<const detail::Storage*, Memory> memories_;
  std::unordered_map<const detail::TensorImpl*, std::pair<Tensor, Tensor>> gradients_;  // a leaf, and its gradient
  std::optional<std::pair<int64_t, int64_t>> bounds_;
  const Call* outermost_ = nullptr;  // the model's own call, for which rules are running
  Device device_;
  bool has_seen_autocast_ = false;
  std::string refusal_;  // kept, since the model may catch the error
};

}  // namespace kiln::exporter
