#include "builder.h"

#include <algorithm>

#include "../formula/sketch.h"
#include "kiln/ops.h"

namespace kiln::detail {
namespace {

using RowNode = Formula::Node;

/// The offset of each column.
std::vector<int64_t> offsets_along(const std::vector<Run>& runs, int64_t first) {
  std::vector<int64_t> offsets = {first};
  for (const Run& run : runs) {
    const size_t inner = offsets.size();
    for (size_t i = inner; i < inner * run.size; ++i) offsets.push_back(offsets[i - inner] + run.stride);
  }
  return offsets;
}

Region::Access access_of(const RowFormula& formula, const Formula::Array& array) {
  const Axes columns = (array.axes() & formula.columns()) != 0 ? formula.columns() : 0;
  return {0, runs_of(formula.formula, array, formula.rows), runs_of(formula.formula, array, columns)};
}

RowFormula over_matrix(const Tensor& matrix) { return {{matrix.device(), matrix.shape()}, 1}; }

RowNode plain_node(DType dtype, std::vector<int> operands = {}) {
  return {.kind = RowNode::Kind::functor, .dtype = dtype, .operands = std::move(operands)};
}

/// The last of the `add` calls that, one after another, are all that uses a step's result; -1 if there is none.
int root_of_additions(const Rewriter& rewriter, int step, Tensor result) {
  for (int root = -1;; root = step) {
    const Link add = link_at(rewriter, rewriter.only_reader(step, result).value_or(-1), "add");
    if (!add || !add->has_input(0) || !add->has_input(1) || shares_storage(add->input(0), add->input(1))) return root;
    const Tensor& term = add->input(shares_storage(add->input(0), result) ? 0 : 1);
    if (!covers_storage(result) || !covers_storage(term) || !is_same_layout(term, add->output())) return root;
    step = add.step;
    result = add->output();
  }
}

/// A 16-bit product that only an activation reads is not rounded before it, which would take as long as most of those.
void keep_products_wide(Region& region) {
  std::vector<int> uses(region.steps.size());
  for (const Region::Step& step : region.steps) {
    for (const int operand : step.node.operands) {
      if (operand == RowNode::number) continue;
      const bool is_activation = step.kind == Region::Step::Kind::functor && step.node.op != nullptr &&
                                 step.node.dtype == region.steps[operand].node.dtype;
      uses[operand] += is_activation ? 1 : 2;
    }
  }
  for (size_t i = 0; i < uses.size(); ++i) {
    if (region.steps[i].kind == Region::Step::Kind::product && uses[i] == 1) region.steps[i].node.dtype = DType::f32;
  }
}

/// Whether the array's offset is the number of each position along these axes.
bool counts_along(const Formula& formula, const Formula::Array& array, Axes axes) {
  const std::vector<Run> runs = runs_of(formula, array, axes);
  return array.offset == 0 && (array.axes() & ~axes) == 0 && runs.size() == 1 &&
         (runs[0].stride == 1 || runs[0].size == 1);
}

}  // namespace

bool RegionBuilder::add(int step, const RowCall& call) {
  constexpr size_t most_steps = 260;  // more would take seconds to compile
  members_.push_back(step);
  if (region_.steps.size() > most_steps) return false;
  if (call.product) return add_product(*call.product, call.is_outer);
  if (call.prepared_from.defined() && !is_from_outside(call.prepared_from)) return false;
  preparations_.insert(preparations_.end(), call.preparations.begin(), call.preparations.end());
  std::vector<std::vector<int>> values(call.formulas.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (!add_formula(call.formulas[i], values[i])) return false;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    for (const Formula::Store& store : call.formulas[i].formula.stores) {
      const int value = values[i][store.node];
      if (!(value >= 0 ? write(call.formulas[i], store.array, value) : add_total(call.formulas[i], store, values[i])))
        return false;
    }
  }
  return true;
}

bool RegionBuilder::add_product(const Product& product, bool is_outer) {
  const Tensor& right = product.right;
  const int terms = static_cast<int>(right.size(0)), width = static_cast<int>(right.size(1));
  const int left = read_matrix(is_outer ? product.left.transpose(0, 1) : product.left);
  if (left < 0) return false;
  Step step{is_outer ? Kind::outer : Kind::product, plain_node(right.dtype(), {left}), width};
  if (is_outer) {
    step.node.operands.push_back(read_matrix(right));
    const int lines = region_.steps[left].width;
    return step.node.operands[1] >= 0 && add_sum(std::move(step), {0, lines, width, true, plain_node(DType::f32)},
                                                 {.result = product.result, .sizes = {lines, width}, .dims = {0}});
  }

  if (!is_from_outside(right)) return false;
  step.is_turned = width > 1 ? right.stride(1) == 1 : terms > 1 && right.stride(0) != 1;
  const Tensor stored = step.is_turned ? right : right.transpose(0, 1);
  const size_t input = input_for(stored, false);
  step.index = std::ranges::find(region_.weights, input, &Region::Weight::input) - region_.weights.begin();
  if (step.index == region_.weights.size()) {
    region_.weights.push_back(
        {input, step.is_turned ? terms : width, step.is_turned ? width : terms, stored.stride(0), stored.dtype()});
    limits_.weight_bytes -=
        (stored.size(0) + 7) * (stored.size(1) + 15) * static_cast<int64_t>(size_of(stored.dtype()));
  }
  const RowFormula result = over_matrix(product.result);
  if (product.bias.defined()) step.node.operands.push_back(read(result, result.formula.array_of(product.bias)));
  return limits_.weight_bytes >= 0 && step.node.operands.back() >= 0 &&
         write(result, result.formula.array_of(product.result), append(std::move(step)));
}

// A node that reduces the rows has the value -1, and so has a cast of one.
bool RegionBuilder::add_formula(const RowFormula& formula, std::vector<int>& values) {
  const auto columns = static_cast<int>(formula.formula.count(formula.columns()));
  for (const RowNode& node : formula.formula.nodes) {
    Step step{Kind::functor, node, 1, false};
    step.node.array.tensor = Tensor();
    bool is_total = (node.reduced & formula.rows) != 0;
    if (is_total && ((node.reduced & formula.rows) != formula.rows || values[node.operands[0]] < 0)) return false;
    for (int& operand : step.node.operands) {
      if (operand == RowNode::number) continue;
      operand = values[operand];
      if (operand < 0 && (node.kind != RowNode::Kind::functor || node.op != nullptr)) return false;
      is_total = is_total || operand < 0;
      step.width = std::max(step.width, operand < 0 ? 1 : region_.steps[operand].width);
      step.has_rows = step.has_rows || operand < 0 || region_.steps[operand].has_rows;
    }
    if (is_total) {
      values.push_back(-1);
    } else if (node.kind == RowNode::Kind::load) {
      values.push_back(read(formula, node.array));
      if (values.back() < 0) return false;
    } else if (node.kind == RowNode::Kind::position) {
      if (!counts_along(formula.formula, node.array, formula.columns())) return false;
      values.push_back(append({Kind::column, node, columns, false}));
    } else if (node.kind == RowNode::Kind::check) {
      if (!counts_along(formula.formula, node.array, formula.rows) || step.width > 1) return false;
      append({Kind::check, step.node});
      step.node = sketching::functor_node(nullptr, DType::i64, DType::f32, false);
      step.node.operands = {values[node.operands[0]]};
      values.push_back(append(std::move(step)));
    } else if (node.kind == RowNode::Kind::dropout) {
      if (node.array.tensor.defined() && !is_from_outside(node.array.tensor)) return false;
      step = {Kind::dropout, step.node, columns, true, access_of(formula, node.array)};
      step.access.input = input_for(node.array.tensor, false);
      if (!step.access.is_plain(columns) || step.access.rows[0].stride != columns) return false;
      values.push_back(append(std::move(step)));
    } else if (node.kind == RowNode::Kind::reduction) {
      if (formula.formula.count(node.reduced) != columns) return false;
      values.push_back(append({.kind = Kind::reduce, .node = step.node, .span = columns}));
    } else {
      values.push_back(append(std::move(step)));
    }
  }
  return true;
}

bool RegionBuilder::add_total(const RowFormula& formula, const Formula::Store& store, const std::vector<int>& values) {
  const RowNode* node = &formula.formula.nodes[store.node];
  while (node->kind != RowNode::Kind::reduction) node = &formula.formula.nodes[node->operands[0]];
  const int value = values[node->operands[0]], width = region_.steps[value].width;
  Sum sum{.result = formula.formula.view_of(store.array), .dims = {0}};
  for (int axis = 0; axis < formula.formula.sizes.rank(); ++axis) {
    if (has_dim(formula.rows, axis)) continue;
    const bool is_reduced = has_dim(node->reduced, axis);
    sum.sizes.push_back(is_reduced ? formula.formula.sizes[axis] : sum.result.size(axis));
    if (is_reduced) sum.dims.push_back(sum.sizes.rank());
  }
  if (width > 1 && sum.sizes.numel() != width) return false;
  RowNode reduction = *node;
  reduction.operands.clear();
  return add_sum({Kind::total, plain_node(node->compute, {value}), width}, {0, 1, width, false, reduction},
                 std::move(sum));
}

// A weight that is used several times has a gradient for each use, and those are then added. They share one total.
bool RegionBuilder::add_sum(Step step, const Region::Total& total, Sum sum) {
  if (!written_.try_emplace(&storage_of(sum.result), Written{members_.back(), sum.result}).second) return false;
  const bool is_plain_sum = total.reduction.reducer == Formula::Reducer::sum && total.reduction.divisor == 1;
  if (is_plain_sum && sum.result.is_contiguous()) sum.root = root_of_additions(rewriter_, members_.back(), sum.result);
  const auto shared = std::ranges::find_if(sums_, [&](const Sum& other) {
    return other.total && sum.root >= 0 && other.root == sum.root && other.sizes == sum.sizes &&
           other.dims == sum.dims && region_.totals[*other.total].is_outer == total.is_outer &&
           region_.totals[*other.total].width == total.width;
  });
  if (shared != sums_.end()) {
    step.index = *shared->total;
    const Call& add = *rewriter_.call(*rewriter_.only_reader(members_.back(), sum.result));
    sum.result = add.input(shares_storage(add.input(0), sum.result) ? 0 : 1);
  } else {
    sum.total = step.index = region_.totals.size();
    region_.totals.push_back(total);
    if (total.is_outer) limits_.outer_elements -= int64_t{total.lines} * total.width;
  }
  sums_.push_back(std::move(sum));
  append(std::move(step));
  return limits_.outer_elements >= 0;
}

int RegionBuilder::read(const RowFormula& formula, const Formula::Array& array) {
  Region::Access access = access_of(formula, array);
  const std::vector<int64_t> offsets = offsets_along(access.columns, array.offset);
  if (is_from_outside(array.tensor)) {
    access.input = input_for(formula.formula.view_of(array), false);
    const auto is_same_run = [](const Run& a, const Run& b) { return a.size == b.size && a.stride == b.stride; };
    const auto same = std::ranges::find_if(region_.steps, [&](const Step& step) {
      return step.kind == Kind::load && step.access.input == access.input &&
             std::ranges::equal(step.access.rows, access.rows, is_same_run) &&
             std::ranges::equal(step.access.columns, access.columns, is_same_run);
    });
    if (same != region_.steps.end()) return static_cast<int>(same - region_.steps.begin());
    return append({Kind::load, plain_node(array.tensor.dtype()), static_cast<int>(offsets.size()),
                   (array.axes() & formula.rows) != 0, std::move(access)});
  }
  const Written& written = written_.at(&storage_of(array.tensor));
  const int64_t pitch = std::ssize(written.columns);
  if (access.rows.size() > 1 || access.rows[0].stride != pitch || written.tensor.dtype() != array.tensor.dtype())
    return -1;
  std::vector<Source> sources;
  for (const int64_t offset : offsets) {
    if (offset >= pitch || written.columns[offset].value < 0) return -1;
    sources.push_back(written.columns[offset]);
  }
  const int value = recall(sources);
  if (value >= 0) obstacle_ = -1;
  return value;
}

// The matrix units need every column, so one that repeats is written out.
int RegionBuilder::read_matrix(const Tensor& matrix) {
  const RowFormula formula = over_matrix(matrix);
  const int value = read(formula, formula.formula.array_of(matrix)), width = static_cast<int>(matrix.size(1));
  if (value < 0 || region_.steps[value].width == width) return value;
  return append({.kind = Kind::rearrange,
                 .node = plain_node(matrix.dtype(), {value}),
                 .width = width,
                 .pieces = {{0, width, 0}}});
}

int RegionBuilder::recall(const std::vector<Source>& sources) {
  constexpr size_t most_pieces = 12;  // each costs every column a test
  const Step& first = region_.steps[sources[0].value];
  Step step{Kind::rearrange, plain_node(first.node.dtype), static_cast<int>(sources.size())};
  for (const auto [value, column] : sources) {
    Region::Piece* const last =
        step.pieces.empty() || step.node.operands.back() != value ? nullptr : &step.pieces.back();
    if (last != nullptr && last->count == 1) last->step = column - last->first;
    if (last != nullptr && column == last->first + last->count * last->step) {
      ++last->count;
      continue;
    }
    step.node.operands.push_back(value);
    step.pieces.push_back({column, 1, 1});
  }
  const bool is_all = step.width == first.width && step.pieces[0].first == 0 && step.pieces[0].step == 1;
  if (step.pieces.size() == 1 && (is_all || first.width == 1)) return sources[0].value;
  return step.pieces.size() > most_pieces ? -1 : append(std::move(step));
}

// Threads run a region's steps at their own pace, so none may store where another could load or store.
bool RegionBuilder::write(const RowFormula& formula, const Formula::Array& array, int value) {
  const Region::Access access = access_of(formula, array);
  const std::vector<int64_t> offsets = offsets_along(access.columns, array.offset);
  const auto is_repeated = [](const Run& run) { return run.size > 1 && run.stride == 0; };
  const Storage* const storage = &storage_of(array.tensor);
  if (loaded_.contains(storage) || std::ranges::any_of(access.rows, is_repeated)) return false;
  if (std::ranges::any_of(access.columns, is_repeated) || region_.steps[value].width > std::ssize(offsets))
    return false;
  const int64_t stride = access.rows[0].stride;
  const bool is_by_rows = access.rows.size() == 1 && stride <= 4 * most_region_columns && offsets.back() < stride;

  const auto [entry, is_new] = written_.try_emplace(storage, Written{members_.back(), array.tensor});
  Written& written = entry->second;
  if (is_new) in_order_.push_back(storage);
  if (is_new && is_by_rows) written.columns.resize(stride);
  if (!is_new) {
    if (!is_by_rows || std::ssize(written.columns) != stride || written.tensor.dtype() != array.tensor.dtype())
      return false;
    const auto is_taken = [&](int64_t offset) { return written.columns[offset].value >= 0; };
    if (std::ssize(offsets) == stride) written.stores.clear();
    if (!written.stores.empty() && std::ranges::any_of(offsets, is_taken)) return false;
  }
  for (int i = 0; is_by_rows && i < std::ssize(offsets); ++i)
    written.columns[offsets[i]] = {value, region_.steps[value].width > 1 ? i : 0};
  written.stores.emplace_back(
      formula.formula.view_of(array),
      Step{Kind::store, plain_node(array.tensor.dtype(), {value}), static_cast<int>(offsets.size()), true, access});
  return true;
}

bool RegionBuilder::is_from_outside(const Tensor& tensor) {
  const auto written = written_.find(&storage_of(tensor));
  if (written == written_.end()) loaded_.insert(&storage_of(tensor));
  obstacle_ = written == written_.end() ? -1 : written->second.writer;
  return written == written_.end();
}

size_t RegionBuilder::input_for(const Tensor& tensor, bool is_written) {
  const auto same = std::ranges::find_if(inputs_, [&](const Tensor& input) { return is_same_view(input, tensor); });
  if (same != inputs_.end()) return same - inputs_.begin();
  inputs_.push_back(tensor);
  region_.is_written.push_back(is_written);
  return inputs_.size() - 1;
}

int RegionBuilder::append(Step step) {
  region_.steps.push_back(std::move(step));
  return static_cast<int>(region_.steps.size()) - 1;
}

// Each store comes right after its value, which then need not be held.
Region& RegionBuilder::finish() {
  std::vector<Step> steps = std::exchange(region_.steps, {});
  std::vector<std::vector<Step>> stores(steps.size());
  for (const Storage* const storage : in_order_) {
    Written& written = written_.at(storage);
    int user = written.writer;
    while (std::ranges::binary_search(members_, user)) user = rewriter_.next_user(user, written.tensor);
    if (user == rewriter_.size() && !rewriter_.is_visible(written.tensor)) continue;
    for (auto& [view, store] : written.stores) {
      store.access.input = input_for(view, true);
      stores[store.node.operands[0]].push_back(std::move(store));
    }
  }
  std::vector<bool> is_needed(steps.size());
  for (size_t i = steps.size(); i-- > 0;) {
    is_needed[i] = is_needed[i] || steps[i].kind > Kind::product || !stores[i].empty();
    for (const int operand : steps[i].node.operands) {
      if (is_needed[i] && operand != RowNode::number) is_needed[operand] = true;
    }
  }
  std::vector<int> places(steps.size());
  const auto keep = [&](Step& step) {
    for (int& operand : step.node.operands) operand = operand == RowNode::number ? operand : places[operand];
    return append(std::move(step));
  };
  for (size_t i = 0; i < steps.size(); ++i) {
    if (is_needed[i]) places[i] = keep(steps[i]);
    for (Step& store : stores[i]) keep(store);
  }
  keep_products_wide(region_);
  return region_;
}

TensorList RegionBuilder::total_tensors() const {
  TensorList tensors;
  for (const Sum& sum : sums_) tensors.push_back(sum.result);
  return tensors;
}

TensorList RegionBuilder::call(Region& region) {
  for (const std::function<void()>& prepare : preparations_) prepare();
  for (Region::Total& total : region.totals) {
    total.input = inputs_.size();
    inputs_.push_back(empty({region.blocks, total.lines, total.width}, {total.reduction.compute, region.device}));
    region.is_written.push_back(true);
  }
  call_region(region, inputs_);

  TensorList results;
  for (const auto& [result, index, sizes, dims, root] : sums_) {
    if (!index) {
      results.push_back(zeros_like(result));
      continue;
    }
    const Region::Total& total = region.totals[*index];
    Shape whole = sizes, held = total.lines * total.width > 1 ? sizes : Shape::filled(sizes.rank(), 1);
    whole.insert(0, region.blocks);
    held.insert(0, whole[0]);
    const Tensor parts = inputs_[total.input].view(held).expand(whole);
    const Formula::Reducer reducer = total.reduction.reducer;
    const Tensor value = reducer == Formula::Reducer::sum   ? sum(parts, dims)
                         : reducer == Formula::Reducer::max ? amax(parts, dims)
                                                            : amin(parts, dims);
    results.push_back((total.reduction.divisor != 1 ? value / total.reduction.divisor : value).reshape(result.shape()));
  }
  return results;
}

}  // namespace kiln::detail
