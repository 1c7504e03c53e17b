#include "loss_survey.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_set>

#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/builtin_attrs.h"
#include "kiln/kernel/elementwise.h"

namespace kiln::detail {
namespace {

/// How a value depends on the rows of the batch. Of two inputs, the later kind wins.
enum class Rows : uint8_t { none_or_averaged, each, summed };

struct Node {
  std::shared_ptr<TapeEntry> entry;
  bool is_first_output_used = false;
  bool is_total = false;  // one number that is a sum, or a linear combination of sums
  Rows rows = Rows::none_or_averaged;
};
using Nodes = std::map<uint64_t, Node>;  // by the entry's number, so inputs come first

bool is(const TapeEntry& entry, std::string_view op) { return entry.op().name() == op; }

bool is_cross_entropy(const TapeEntry& entry) { return is(entry, "cross_entropy") || is(entry, "nll_loss"); }

Reduction reduction_of(const TapeEntry& entry) {
  if (is(entry, "nll_loss")) return entry.attrs().as<NllLossAttrs>().reduction;
  if (is(entry, "cross_entropy")) return entry.attrs().as<CrossEntropyAttrs>().loss.reduction;
  if (is(entry, "sum") && entry.output_info(0).shape.rank() == 0) return Reduction::sum;
  return is(entry, "mean") ? Reduction::mean : Reduction::none;
}

bool is_untracked_tensor(const TapeEntry& entry, size_t input) {
  return entry.has_input(input) && entry.edges()[input].entry == nullptr && !entry.edges()[input].leaf.defined();
}

/// Whether it divides by a number that could be that of the rows, or multiplies by the inverse of one.
bool could_average(const TapeEntry& entry, int64_t rows) {
  const auto number = [&](size_t i) { return std::abs(entry.attrs().as<Numbers>().values[i].as<double>()); };
  const double least = 0.999 * static_cast<double>(rows);
  if (is(entry, "div")) return !entry.has_input(1) && number(1) >= least;
  if (!is(entry, "mul") || (entry.has_input(0) && entry.has_input(1))) return false;
  return number(entry.has_input(0) ? 1 : 0) * least <= 1;
}

Nodes find_nodes(const Tensor& loss) {
  Nodes nodes;
  const auto use = [&](const Edge& edge) {
    if (edge.entry != nullptr && edge.output == 0) nodes.at(edge.entry->number()).is_first_output_used = true;
  };
  for (const std::shared_ptr<TapeEntry>& entry : entries_behind({loss})) {
    nodes.emplace(entry->number(), Node{entry});
    std::ranges::for_each(entry->edges(), use);
  }
  use(Edge::to(loss));
  return nodes;
}

/// Fills in a node from those of its inputs, and returns whether it is a weighted mean.
bool classify(Node& node, const Nodes& nodes, int64_t rows) {
  const TapeEntry& entry = *node.entry;
  bool takes_totals = true;
  for (size_t i = 0; i < entry.edges().size(); ++i) {
    if (const Edge& edge = entry.edges()[i]; edge.entry != nullptr) {
      const Node& input = nodes.at(edge.entry->number());
      node.rows = std::max(node.rows, input.rows);
      takes_totals = takes_totals && input.is_total;
    } else if (is_untracked_tensor(entry, i)) {
      const Shape& shape = entry.input_info(i).shape;
      if (shape.rank() > 0 && shape[0] == rows) node.rows = std::max(node.rows, Rows::each);
    } else if (edge.leaf.defined()) {
      takes_totals = false;
    }
  }
  const Reduction reduction = reduction_of(entry);
  const bool is_one_number = entry.output_info(0).shape.numel() == 1;
  const bool is_linear =
      is(entry, "add") || is(entry, "sub") || is(entry, "neg") || is(entry, "mul") || is(entry, "copy");
  node.is_total = reduction == Reduction::sum || (is_linear && is_one_number && takes_totals);
  const bool is_quotient = is(entry, "div") && is_one_number && takes_totals && is_untracked_tensor(entry, 1);

  if (reduction == Reduction::mean || is_quotient || is(entry, whole_batch_sum) || could_average(entry, rows)) {
    node.rows = Rows::none_or_averaged;
  } else if (reduction == Reduction::sum && (node.rows == Rows::each || is_cross_entropy(entry))) {
    node.rows = Rows::summed;
  }
  return is_quotient || (is_cross_entropy(entry) && reduction == Reduction::mean && node.is_first_output_used);
}

}  // namespace

Tensor WeightedMean::divisor() const {
  // That of a cross-entropy is the first element of its second output.
  const auto divisor = std::ranges::find_if(entry->all_kept(), [&](const TapeEntry::Kept& kept) {
    return kept.index == 1 && kept.is_output == is_cross_entropy(*entry);
  });
  return divisor == entry->all_kept().end() ? Tensor() : divisor->tensor.detach().reshape({-1}).select(0, 0);
}

int64_t WeightedMean::targets() const { return is_cross_entropy(*entry) ? entry->input_info(1).shape.numel() : 0; }

LossSurvey survey(const Tensor& loss, int64_t rows) {
  const Edge root = Edge::to(loss);
  Nodes nodes = find_nodes(loss);
  LossSurvey found;
  if (root.leaf.defined()) found.leaves.push_back(root.leaf);
  std::unordered_set<const TensorImpl*> seen;
  for (auto& [number, node] : nodes) {
    if (classify(node, nodes, rows)) found.means.push_back({node.entry});
    for (const Edge& edge : node.entry->edges()) {
      if (edge.leaf.defined() && seen.insert(&impl_of(edge.leaf)).second) found.leaves.push_back(edge.leaf);
    }
    found.sums_rows = node.rows == Rows::summed;  // the last is the loss's own
  }
  // A loop that takes a loss of each row on its own: those are not parts of means over the whole batch.
  const auto spans_rows = [&](const WeightedMean& mean) { return mean.targets() % rows == 0; };
  if (rows > 1 && std::ssize(found.means) == rows && !std::ranges::all_of(found.means, spans_rows)) found.means.clear();
  return found;
}

std::optional<WeightedMean> as_weighted_mean(const Tensor& value) {
  const std::shared_ptr<TapeEntry> entry = Edge::to(value).entry;
  if (entry == nullptr || !(is_cross_entropy(*entry) || is(*entry, "div"))) return {};
  const std::vector<WeightedMean> means = survey(value, 0).means;
  return !means.empty() && means.back().entry == entry ? std::optional(means.back()) : std::nullopt;
}

}  // namespace kiln::detail
