#include "survey.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

namespace kiln::exporter {
namespace {

/// A trace takes no memory for its tensors, so it can try sizes that no run would.
constexpr int64_t largest_tried = 1 << 16;

/// Small and round sizes are where code has special cases; 5040 has many divisors. Multiples of the example suit a
/// model that takes only some sizes, and their neighbours show how it rounds.
std::set<int64_t> sizes_to_try(const Dimension& dimension) {
  const int64_t example = std::max<int64_t>(dimension.example, 1);
  std::set<int64_t> sizes = {32, 64, 100, 128, 256, 512, 1000, 1024, 5040};
  for (int64_t size = 0; size <= 16; ++size) sizes.insert(size);
  sizes.insert({example / 2, example - 1, example + 1, example + 2});
  sizes.insert({dimension.example, 2 * example, 3 * example, dimension.least});
  for (int64_t size = 4 * example; size <= 4 * std::max(largest_tried, example); size *= 4)
    sizes.insert({size, size + 1});
  if (dimension.most <= *sizes.rbegin()) sizes.insert(dimension.most);
  return sizes;
}

/// The first place at which a column changes next to a level stretch, as one that is rounded or bounded does.
std::optional<size_t> first_step(const std::vector<const std::vector<double>*>& rows, size_t column) {
  const auto at = [&](size_t i) { return i < rows.size() ? (*rows[i])[column] : NAN; };
  for (size_t i = 0; i + 1 < rows.size(); ++i) {
    if (std::islessgreater(at(i), at(i + 1)) && (at(i - 1) == at(i) || at(i + 1) == at(i + 2))) return i;
  }
  return {};
}

[[noreturn]] void fail_other_work(const std::string& difference) {
  fail("export_onnx: the model does other work with ", difference,
       ". The file cannot hold a loop, a branch or a table in host code that depends on a dynamic size. Write it with "
       "ops, keep that size fixed, or bound it with `ranges`");
}

}  // namespace

Survey::Survey(const Subject& subject, std::vector<Dimension> dimensions, const decltype(OnnxOptions::ranges)& ranges)
    : subject_(subject), dimensions_(std::move(dimensions)) {
  Sizes sizes;
  for (const Dimension& dimension : dimensions_) sizes.push_back(dimension.example);
  std::vector<int64_t> counts;
  Graph first = trace(sizes, counts);
  for (size_t i = 0; i < counts.size(); ++i) {
    dimensions_.push_back({detail::concat("nonzero_", i), counts[i], {}, 0});
    sizes.push_back(counts[i]);
  }
  for (const auto& [name, range] : ranges) {
    const auto named = std::ranges::find(dimensions_, name, &Dimension::name);
    require(named != dimensions_.end(), "export_onnx: `ranges` has \"", name, "\", but no dimension has that name");
    require(range.first <= named->example && named->example <= range.second, "export_onnx: the range of \"", name,
            "\" is ", range.first, " to ", range.second, ", but the example has ", named->example);
    *named = {name, named->example, named->places, std::max<int64_t>(range.first, 0), range.second, true};
  }
  take_graph(std::move(first), sizes);
}

void Survey::vary_sizes() {
  for (size_t i = 0; i < dimensions_.size(); ++i) {  // away from the special cases of small sizes, if that is possible
    const int64_t example = std::max<int64_t>(dimensions_[i].example, 1);
    if (!try_size(graph_sizes_, i, 2 * example)) try_size(graph_sizes_, i, example + 2);
  }
  std::vector<std::vector<int64_t>> choices(dimensions_.size());
  for (size_t i = 0; i < dimensions_.size(); ++i) choices[i] = sweep(i);
  if (choices.size() > 1) try_together(choices);
}

Graph Survey::trace(const Sizes& sizes, std::vector<int64_t>& counts) const {
  std::vector<Shape> shapes;
  shapes.reserve(subject_.examples.size());
  for (const Tensor& example : subject_.examples) shapes.push_back(example.shape());
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (dimensions_[i].places.empty()) counts.push_back(sizes[i]);
    for (const auto& [input, dim] : dimensions_[i].places) shapes[input][dim] = sizes[i];
  }
  return GraphTracer::trace(subject_, shapes, counts);
}

/// Returns whether the model takes these sizes.
bool Survey::try_sizes(const Sizes& sizes) {
  if (rows_.contains(sizes) || failures_.contains(sizes)) return rows_.contains(sizes);
  Graph graph;
  try {
    std::vector<int64_t> counts;
    graph = trace(sizes, counts);
  } catch (const Refusal& refusal) {
    fail(refusal.what(), " (with ", describe(sizes), ')');
  } catch (const std::exception& error) {
    failures_[sizes] = error.what();
    return false;
  }
  const int64_t surplus = long_dimensions(graph) - long_dimensions(graph_);
  if (surplus > 0) {
    take_graph(std::move(graph), sizes);
    return true;
  }
  std::optional<Twins> twins = match_exactly(graph_, graph);
  if (!twins) {
    differences_[sizes] =
        detail::concat(describe(sizes), " than with ", describe(graph_sizes_), ": ", first_difference(graph_, graph));
    if (surplus < 0) twins = match_but_for_views(graph_, graph);
    if (!twins) fail_other_work(differences_[sizes]);
  }
  add_row(sizes, graph, *twins);
  return true;
}

bool Survey::try_size(Sizes sizes, size_t dimension, int64_t size) {
  sizes[dimension] = size;
  return size >= dimensions_[dimension].least && size <= dimensions_[dimension].most && try_sizes(sizes);
}

/// Makes this the graph that the others are held to. Unless it is as the last one, their rows are made again.
void Survey::take_graph(Graph graph, const Sizes& sizes) {
  std::map<Sizes, Row> stale;
  if (!match_exactly(graph_, graph)) {
    stale.swap(rows_);
    differences_.clear();
  }
  graph_ = std::move(graph);
  graph_sizes_ = sizes;
  first_column_ = {0};
  for (const Node& node : graph_.nodes)
    first_column_.push_back(first_column_.back() + node.numbers.size() + node.shape.rank());
  add_row(sizes, graph_, *match_exactly(graph_, graph_));
  for (const auto& earlier : stale) try_sizes(earlier.first);
}

void Survey::add_row(const Sizes& sizes, const Graph& graph, const Twins& twins) {
  Row& row = rows_[sizes] = Row(first_column_.back(), NAN);
  for (size_t i = 0; i < twins.size(); ++i) {
    if (twins[i] < 0) continue;
    const Node &own = graph_.nodes[i], &twin = graph.nodes[twins[i]];
    if (own.shape.rank() != twin.shape.rank() || own.attributes != twin.attributes) continue;
    double* next = row.data() + first_column_[i];
    for (const Scalar number : twin.numbers) *next++ = number.as<double>();
    std::ranges::copy(twin.shape, next);
  }
}

/// Varies one dimension, from small to large, so that a loop over it is found while it is short. Then it bisects to
/// find the largest size that the model takes, and where each number that goes in steps takes its first. Returns the
/// sizes that the model took.
std::vector<int64_t> Survey::sweep(size_t dimension) {
  const Sizes base = graph_sizes_;
  const Dimension& swept = dimensions_[dimension];
  const auto with = [&](int64_t size) {
    Sizes sizes = base;
    sizes[dimension] = size;
    return sizes;
  };
  std::set<int64_t> taken, refused, next = sizes_to_try(swept);
  next.insert(base.begin(), base.end());
  while (!next.empty()) {
    for (const int64_t size : std::exchange(next, {})) (try_size(base, dimension, size) ? taken : refused).insert(size);
    const auto bisect = [&](int64_t low, int64_t high) {
      const int64_t middle = low + (high - low) / 2;
      if (!taken.contains(middle) && !refused.contains(middle)) next.insert(middle);
    };
    if (const auto above = refused.upper_bound(*taken.rbegin()); above != refused.end())
      bisect(*taken.rbegin(), *above);
    const std::vector<int64_t> sizes(taken.begin(), taken.end());
    std::vector<const Row*> rows;
    rows.reserve(sizes.size());
    for (const int64_t size : sizes) rows.push_back(&rows_.at(with(size)));
    for (size_t i = 0; i < first_column_.back(); ++i) {
      if (const std::optional<size_t> step = first_step(rows, i)) bisect(sizes[*step], sizes[*step + 1]);
    }
  }
  // A trace with other views says nothing about the sizes in the graph's own, so enough others must.
  const auto has_other_views = [&](int64_t size) { return differences_.contains(with(size)); };
  const auto odd = std::ranges::find_if(taken, has_other_views);
  if (odd != taken.end() && std::ssize(taken) - std::ranges::count_if(taken, has_other_views) < 3)
    fail_other_work(differences_[with(*odd)]);
  // A size of 1 may pass only because it broadcasts.
  const auto failure = failures_.find(with(base[dimension] + 1));
  if (taken.size() - taken.count(1) <= 1 && failure != failures_.end()) {
    fail("export_onnx: the size \"", swept.name, "\" cannot vary. With ", describe(failure->first),
         " the model fails: ", failure->second,
         "\nName in `dynamic_axes` each dimension that has this size, and give \"\" to one that does not",
         swept.name == "batch" ? ", or turn `dynamic_batch` off" : "");
  }
  return {taken.begin(), taken.end()};
}

/// Tells a product of two sizes from their sum, and tries the extremes of all at once.
void Survey::try_together(const std::vector<std::vector<int64_t>>& choices) {
  std::minstd_rand generator;
  for (size_t round = 0; round < 8 + 4 * choices.size(); ++round) {
    Sizes sizes;
    for (const std::vector<int64_t>& taken : choices)
      sizes.push_back(round == 0 ? taken.front() : round == 1 ? taken.back() : taken[generator() % taken.size()]);
    try_sizes(sizes);
  }
}

Series Survey::column(size_t index) const {
  Series series;
  for (const auto& [sizes, row] : rows_) series.push_back(row[index]);
  return series;
}

Series Survey::dimension(size_t index) const {
  Series series;
  for (const auto& [sizes, row] : rows_) series.push_back(static_cast<double>(sizes[index]));
  return series;
}

std::string Survey::describe(const Sizes& sizes) const {
  std::string text;
  for (size_t i = 0; i < sizes.size(); ++i)
    text += detail::concat(i > 0 ? ", " : "", dimensions_[i].name, '=', sizes[i]);
  return text;
}

std::string Survey::describe_trace(size_t trace) const {
  return describe(std::next(rows_.begin(), static_cast<ptrdiff_t>(trace))->first);
}

}  // namespace kiln::exporter
