// The fused op on the CPU. A block of positions goes through one node after another, each by its own op's loop, and
// stays in the cache meanwhile. A node that is the same in all lines, or all along each, has one line or one element in
// each, and is not found again until that changes.
#include <memory>

#include "../passes/views.h"
#include "blocks.h"
#include "epilogue.h"
#include "kiln/kernel/parallel.h"

namespace kiln::detail {
namespace {

using Node = Formula::Node;

void* advanced(void* data, int64_t elements, DType dtype) {
  return static_cast<std::byte*>(data) + elements * size_of(dtype);
}

/// An array as blocks meet it.
struct Walk {
  void* data = nullptr;
  std::vector<Run> across, along;

  /// Calls `body(elements, place, lines, length)` for each evenly spaced piece of a block, where `elements` has an
  /// offset in place of its data, and `place` is the piece's in the block.
  template <class Body>
  void for_each_piece(Range lines, Range line, const Body& body) const {
    for_each_stretch(across, lines, [&](int64_t lines_done, int64_t line_offset, int64_t count) {
      for_each_stretch(along, line, [&](int64_t done, int64_t offset, int64_t length) {
        body(line_offset + offset, lines_done, done, count, length);
      });
    });
  }

  /// The offset of the block, if it is contiguous here; otherwise -1.
  int64_t whole(Range lines, Range line) const {
    if ((line.count > 1 && along[0].stride != 1) || (lines.count > 1 && across[0].stride != line.count)) return -1;
    if (lines.first % across[0].size + lines.count > across[0].size) return -1;
    if (line.first % along[0].size + line.count > along[0].size) return -1;
    int64_t first = 0;
    for_each_piece(lines, line, [&](int64_t offset, auto... /*others*/) { first = offset; });
    return first;
  }
};

/// One thread's buffers and loops for a formula.
class BlockRunner {
 public:
  BlockRunner(const Formula& formula, const Matrix& matrix, int64_t positions, const Tensor* inputs)
      : formula_(formula), matrix_(matrix), states_(formula.nodes.size()) {
    const Axes along = matrix.is_turned ? matrix.rows : matrix.columns, across = formula.all_axes() & ~along;
    const auto walk_of = [&](const Formula::Array& array, const Tensor& input) {
      return Walk{input.defined() ? input.raw_data() : nullptr, runs_of(formula, array, across),
                  runs_of(formula, array, along)};
    };
    const std::vector<Axes> axes = formula.axes_of_nodes();
    for (size_t i = 0; i < states_.size(); ++i) {
      const Node& node = formula.nodes[i];
      State& state = states_[i];
      Axes own = node.kind == Node::Kind::reduction ? ~node.reduced : axes[i];
      for (const int operand : node.operands) {
        if (operand == Node::number) continue;
        states_[operand].last_use = i;
        if (node.kind != Node::Kind::reduction)
          own |= (states_[operand].is_across ? across : 0) | (states_[operand].is_along ? along : 0);
      }
      std::tie(state.is_across, state.is_along) = std::pair((own & across) != 0, (own & along) != 0);
      if (node.kind == Node::Kind::functor) state.run = functor_for(node.op).run;
      if (node.has_array()) state.walk = walk_of(node.array, node.has_input() ? *inputs++ : Tensor());
    }
    for (const Formula::Store& store : formula.stores) {
      stores_.push_back(walk_of(store.array, *inputs++));
      State& state = states_[store.node];
      state.last_use = states_.size();
      if (can_write_directly(store)) state.output = static_cast<int>(stores_.size()) - 1;
      store_sides_.emplace_back((store.array.axes() & across) != 0, (store.array.axes() & along) != 0);
    }
    assign_buffers(positions);
    loop_.rank = 1;
    loop_.out.strides[0] = 1;
  }

  void run(Range rows, Range columns, bool starts_totals) {
    const Range lines = matrix_.is_turned ? columns : rows, line = matrix_.is_turned ? rows : columns;
    const bool is_first = lines_.first < 0, lines_move = lines != lines_, line_moves = line != line_;
    const bool is_resized = lines.count != lines_.count || line.count != line_.count;
    std::tie(lines_, line_) = std::pair(lines, line);
    for (size_t i = 0; i < states_.size(); ++i) {
      const Node& node = formula_.nodes[i];
      State& state = states_[i];
      const bool changes = is_first || (state.is_across && lines_move) || (state.is_along && line_moves) ||
                           (state.is_across && state.is_along) || node.kind == Node::Kind::reduction;
      state.is_spread = state.is_spread && !changes && !is_resized;
      if (!changes) continue;
      state.values = state.buffer;
      if (const int64_t offset = state.output < 0 ? -1 : stores_[state.output].whole(lines, line); offset >= 0)
        state.values = advanced(stores_[state.output].data, offset, node.dtype);
      if (node.kind == Node::Kind::load) load(node, state);
      if (node.kind == Node::Kind::functor) apply(node, state);
      if (node.kind == Node::Kind::dropout) drop(node, state);
      if (node.kind == Node::Kind::position) number(node, state);
      if (node.kind == Node::Kind::check) check(node, state);
      if (node.kind == Node::Kind::reduction) reduce(node, state, starts_totals);
    }
    for (size_t i = 0; i < stores_.size(); ++i) {
      if (!matrix_.is_total(formula_.nodes[formula_.stores[i].node])) store(i, 0);
    }
  }

  /// After the last rows of these columns.
  void store_totals(int64_t part) {
    (matrix_.is_turned ? line_ : lines_) = {0, 1};
    for (size_t i = 0; i < stores_.size(); ++i) {
      const Formula::Store& total = formula_.stores[i];
      const Node& node = formula_.nodes[total.node];
      if (!matrix_.is_total(node)) continue;
      finish(node, states_[total.node], is_floating(node.compute) ? DType::f64 : DType::i64);
      store(i, part * total.part_stride);
    }
    lines_ = {};
  }

 private:
  struct State {
    bool is_across = false, is_along = false;  // whether it changes from line to line, and along one
    void* values = nullptr;                    // of this block, in the node's dtype
    void* buffer = nullptr;
    void* spare = nullptr;  // for its values at every position, or for a reduction's before they are finished
    bool is_spread = false;
    size_t last_use = 0;
    int output = -1;  // a store that it may write straight into
    Walk walk;
    LoopFunction run;
  };

  /// Whether the node has a value at every position.
  bool is_full(const State& state) const {
    return state.is_along &&
           (state.is_across || formula_.count(matrix_.is_turned ? matrix_.columns : matrix_.rows) == 1);
  }

  // An earlier node than the last could overwrite an input too soon.
  bool can_write_directly(const Formula::Store& store) const {
    const auto loads_it = [&](const Node& node) {
      return node.kind == Node::Kind::load && shares_storage(node.array.tensor, store.array.tensor);
    };
    const bool is_last = formula_.stores.size() == 1 && store.node + 1 == std::ssize(formula_.nodes);
    return is_full(states_[store.node]) && store.array.axes() == formula_.all_axes() &&
           formula_.nodes[store.node].kind == Node::Kind::functor &&
           (is_last || std::ranges::none_of(formula_.nodes, loads_it));
  }

  /// A node with a value at every position passes its buffer on after its last use.
  void assign_buffers(int64_t positions) {
    const int64_t room = (positions + 15) / 8 * 8;
    memory_ = std::make_unique_for_overwrite<double[]>(2 * states_.size() * room + 8);
    double* next = memory_.get() + (-reinterpret_cast<uintptr_t>(memory_.get()) % 64) / sizeof(double);
    std::vector<void*> unused;
    for (size_t i = 0; i < states_.size(); ++i) {
      State& state = states_[i];
      const bool reuses = is_full(state) && !unused.empty() && formula_.nodes[i].kind != Node::Kind::reduction;
      state.buffer = reuses ? unused.back() : std::exchange(next, next + room);
      if (reuses) unused.pop_back();
      if (!reuses) state.spare = std::exchange(next, next + room);
      for (size_t earlier = 0; earlier < i; ++earlier) {
        if (states_[earlier].last_use == i && is_full(states_[earlier])) unused.push_back(states_[earlier].buffer);
      }
    }
  }

  Range lines_of(const State& state) const { return state.is_across ? lines_ : Range{0, 1}; }
  Range line_of(const State& state) const { return state.is_along ? line_ : Range{0, 1}; }
  int64_t count_of(const State& state) const { return lines_of(state).count * line_of(state).count; }
  Lines as_lines(const State& state) const {
    return {state.values, state.is_across ? line_of(state).count : 0, state.is_along ? 1 : 0};
  }

  /// A node's values at every position of the block.
  void* spread(int node) {
    State& state = states_[node];
    if (count_of(state) == lines_.count * line_.count) return state.values;
    if (!std::exchange(state.is_spread, true))
      move_lines(size_of(formula_.nodes[node].dtype), {state.spare, line_.count, 1}, as_lines(state), lines_.count,
                 line_.count);
    return state.spare;
  }

  void load(const Node& node, State& state) const {
    const Range lines = lines_of(state), line = line_of(state);
    // What is stored as it was loaded is copied, since another store may come first and overwrite it.
    if (const int64_t offset = state.walk.whole(lines, line);
        offset >= 0 && (state.last_use < states_.size() || stores_.size() == 1)) {
      state.values = advanced(state.walk.data, offset, node.dtype);
      return;
    }
    const Walk& walk = state.walk;
    walk.for_each_piece(
        lines, line, [&](int64_t offset, int64_t lines_done, int64_t done, int64_t count, int64_t length) {
          move_lines(
              size_of(node.dtype), {advanced(state.values, lines_done * line.count + done, node.dtype), line.count, 1},
              {advanced(walk.data, offset, node.dtype), walk.across[0].stride, walk.along[0].stride}, count, length);
        });
  }

  void apply(const Node& node, const State& state) {
    loop_.arity = static_cast<int>(node.operands.size());
    loop_.count = loop_.sizes[0] = count_of(state);
    loop_.compute = node.compute;
    loop_.out.data = state.values;
    loop_.out.dtype = node.dtype;
    for (int i = 0; i < loop_.arity; ++i) {
      const int operand = node.operands[i];
      loop_.numbers[i] = node.numbers[i];
      loop_.in[i] = {};
      if (operand == Node::number) continue;
      const int64_t count = count_of(states_[operand]);
      void* const values = count == 1 || count == loop_.count ? states_[operand].values : spread(operand);
      loop_.in[i] = {values, formula_.nodes[operand].dtype, {count == loop_.count || count > 1 ? 1 : 0}};
    }
    state.run(loop_);
  }

  /// Calls `body(values, line, place, offset, length)` for each piece of a line of a node that uses only the offsets of
  /// its array.
  template <class Body>
  void for_each_line(const Node& node, const State& state, const Body& body) const {
    const Range line = line_of(state);
    state.walk.for_each_piece(
        lines_of(state), line, [&](int64_t offset, int64_t lines_done, int64_t done, int64_t count, int64_t length) {
          for (int64_t i = 0; i < count; ++i) {
            body(advanced(state.values, (lines_done + i) * line.count + done, node.dtype), lines_done + i, done,
                 node.array.offset + offset + i * state.walk.across[0].stride, length);
          }
        });
  }

  void drop(const Node& node, const State& state) {
    const Range lines = lines_of(state), line = line_of(state);
    const State& operand = states_[node.operands[0]];
    move_lines(size_of(node.dtype), {state.values, line.count, 1}, as_lines(operand), lines.count, line.count);
    const Walk& walk = state.walk;
    const auto drop_run = [&](void* values, int64_t index, int64_t stride, int64_t count) {
      drop_on_cpu(node.dtype, values, values, index, stride, count, node.dropout,
                  static_cast<const int64_t*>(walk.data));
    };
    if (const int64_t index = walk.whole(lines, line); index >= 0)
      return drop_run(state.values, node.array.offset + index, 1, count_of(state));
    for_each_line(node, state, [&](void* values, int64_t /*line*/, int64_t /*place*/, int64_t first, int64_t length) {
      drop_run(values, first, walk.along[0].stride, length);
    });
  }

  void number(const Node& node, const State& state) const {
    const auto step = static_cast<int>(state.walk.along[0].stride);
    for_each_line(node, state, [&](void* values, int64_t /*line*/, int64_t /*place*/, int64_t first, int64_t length) {
#pragma omp simd
      for (int i = 0; i < static_cast<int>(length); ++i)
        static_cast<float*>(values)[i] = static_cast<float>(static_cast<int>(first) + i * step);
    });
  }

  void check(const Node& node, const State& state) const {
    const Lines indices = as_lines(states_[node.operands[0]]);
    for_each_line(node, state, [&](void* values, int64_t line, int64_t place, int64_t first, int64_t length) {
      for (int64_t i = 0; i < length; ++i) {
        const int64_t index = static_cast<int64_t*>(indices.data)[line * indices.across + (place + i) * indices.along];
        node.check(index, first + i * state.walk.along[0].stride);
        static_cast<float*>(values)[i] = static_cast<float>(index);
      }
    });
  }

  void reduce(const Node& node, State& state, bool starts_totals) {
    const bool is_total = matrix_.is_total(node);
    reduce_lines(node, is_total ? state.values : state.spare, spread(node.operands[0]), lines_.count, line_.count,
                 is_total == matrix_.is_turned);
    if (is_total) return gather_totals(node, state.spare, state.values, count_of(state), starts_totals);
    finish(node, state, node.compute);
  }

  /// Divides and rounds a reduction's results, which are in `spare`.
  void finish(const Node& node, const State& state, DType dtype) const {
    finish_results(state.values, node.dtype, state.spare, dtype, count_of(state), node.divisor);
  }

  /// An array that repeats from line to line is written by the first, and likewise along them.
  void store(size_t index, int64_t start) const {
    const auto [is_across, is_along] = store_sides_[index];
    if ((!is_across && lines_.first > 0) || (!is_along && line_.first > 0)) return;
    const Walk& walk = stores_[index];
    const DType dtype = formula_.nodes[formula_.stores[index].node].dtype;
    const Lines from = as_lines(states_[formula_.stores[index].node]);
    walk.for_each_piece(
        is_across ? lines_ : Range{0, 1}, is_along ? line_ : Range{0, 1},
        [&](int64_t offset, int64_t lines_done, int64_t done, int64_t count, int64_t length) {
          move_lines(
              size_of(dtype), {advanced(walk.data, start + offset, dtype), walk.across[0].stride, walk.along[0].stride},
              {advanced(from.data, lines_done * from.across + done * from.along, dtype), from.across, from.along},
              count, length);
        });
  }

  const Formula& formula_;
  Matrix matrix_;
  std::vector<State> states_;
  std::vector<Walk> stores_;
  std::vector<std::pair<bool, bool>> store_sides_;
  std::unique_ptr<double[]> memory_;
  Range lines_, line_;
  ElementwiseLoop loop_;
};

/// A task is some rows of one tile of columns: a block of them or, where there are totals, a part.
void run_formula(const Formula& formula, const Tensor* inputs) {
  const Matrix matrix = matrix_of(formula);
  const CpuTile tile = cpu_tile(formula, matrix);
  const bool gathers = has_totals(formula, matrix);
  const int64_t tiles = ceil_div(matrix.column_count, tile.columns), chunks = ceil_div(matrix.row_count, tile.rows);
  const int64_t parts = gathers ? formula.parts : chunks;
  const int64_t work = formula.count() / (tiles * parts) * std::ssize(formula.nodes) / 2;
  parallel_for(tiles * parts, grain_for(work), [&](int64_t begin, int64_t end) {
    BlockRunner runner(formula, matrix, tile.rows * tile.columns, inputs);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task % parts, column = task / parts * tile.columns;
      const int64_t first = gathers ? part * chunks / parts : part,
                    last = gathers ? (part + 1) * chunks / parts : part + 1;
      for (int64_t row = first * tile.rows; row < last * tile.rows; row += tile.rows) {
        runner.run({row, std::min(tile.rows, matrix.row_count - row)},
                   {column, std::min(tile.columns, matrix.column_count - column)}, row == first * tile.rows);
      }
      if (gathers) runner.store_totals(part);
    }
  });
}

}  // namespace

// The places are one line.
Epilogue::Finisher make_finisher(const Formula& formula, const Tensor* inputs) {
  static constexpr int64_t block = 2048;
  const Matrix matrix{formula.all_axes(), 0, formula.count(), 1, false, false};
  return [runner = std::make_shared<BlockRunner>(formula, matrix, block, inputs)](int64_t first, int64_t count) {
    for (int64_t done = 0; done < count; done += block)
      runner->run({0, 1}, {first + done, std::min(block, count - done)}, false);
  };
}

void run_fused_on_cpu(const Call& call) {
  const Tensor* inputs = call.inputs().data();
  for (const Formula& formula : call.attrs<FusedAttrs>().fusion->formulas) {
    run_formula(formula, inputs);
    inputs += std::ranges::count_if(formula.nodes, &Node::has_input) + std::ssize(formula.stores);
  }
}

}  // namespace kiln::detail
