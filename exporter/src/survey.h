#pragma once

#include <map>
#include <string>
#include <vector>

#include "size_formula.h"
#include "tracer.h"

namespace kiln::exporter {

/// A size that may vary.
struct Dimension {
  std::string name;
  int64_t example;
  std::vector<std::pair<int, int>> places = {};  ///< An input and its dimension. None for the count of a `nonzero`.
  int64_t least = 1, most = INT64_MAX;
  bool is_bounded = false;  ///< Whether the caller gave those two.
};

/// Host code computes with sizes as plain integers, which no tracer can follow. So a survey traces the model at many
/// sizes. It requires the same graph at all of them, and notes how each size and number in that graph changes. Sizes at
/// which the model fails, as beyond its table of positions, are left out.
class Survey {
 public:
  /// Traces the example, and adds a dimension for each `nonzero`.
  Survey(const Subject& subject, std::vector<Dimension> dimensions, const decltype(OnnxOptions::ranges)& ranges);
  /// Traces the other sizes.
  void vary_sizes();

  const Graph& graph() const { return graph_; }
  const std::vector<Dimension>& dimensions() const { return dimensions_; }

  /// What one of a node's numbers, one of its sizes, or a dimension was in each trace.
  Series number(int node, size_t i) const { return column(first_column_[node] + i); }
  Series size(int node, int dim) const { return number(node, graph_.nodes[node].numbers.size() + dim); }
  Series dimension(size_t index) const;
  /// As in "batch=3, length=8".
  std::string describe_trace(size_t trace) const;

 private:
  using Sizes = std::vector<int64_t>;  // one for each dimension
  using Row = std::vector<double>;     // of one trace: each node's numbers, then its sizes

  Graph trace(const Sizes& sizes, std::vector<int64_t>& counts) const;
  bool try_sizes(const Sizes& sizes);
  bool try_size(Sizes sizes, size_t dimension, int64_t size);
  void take_graph(Graph graph, const Sizes& sizes);
  void add_row(const Sizes& sizes, const Graph& graph, const Twins& twins);
  std::vector<int64_t> sweep(size_t dimension);
  void try_together(const std::vector<std::vector<int64_t>>& choices);
  Series column(size_t index) const;
  std::string describe(const Sizes& sizes) const;

  const Subject& subject_;
  std::vector<Dimension> dimensions_;
  Graph graph_;  // of the trace with the fewest special cases
  Sizes graph_sizes_;
  std::vector<size_t> first_column_;  // of each node
  std::map<Sizes, Row> rows_;
  std::map<Sizes, std::string> failures_;     // the model's own errors
  std::map<Sizes, std::string> differences_;  // of the traces that match but for views
};

}  // namespace kiln::exporter
