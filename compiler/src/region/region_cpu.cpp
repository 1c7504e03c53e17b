// A region on the CPU. A tile of rows goes through one step after another, and stays in the cache meanwhile.
#include <map>
#include <memory>
#include <numeric>

#include "../formula/blocks.h"
#include "kiln/detail/fused_products.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/parallel.h"
#include "region.h"

namespace kiln::detail {
namespace {

/// One thread's buffers for a region. A value lies row by row, with no gaps.
class TileRunner {
  using Step = Region::Step;
  using Kind = Step::Kind;

 public:
  explicit TileRunner(const Call& call) : call_(call), region_(*region_of(call)), values_(region_.steps.size()) {
    std::vector<size_t> last_use(values_.size());
    int64_t most = 0;
    for (size_t i = 0; i < values_.size(); ++i) {
      const Step& step = region_.steps[i];
      for (const int operand : step.node.operands) last_use[operand >= 0 ? operand : i] = i;
      functors_.push_back(step.kind == Kind::functor ? functor_for(step.node.op).run : nullptr);
      most = std::max(most, int64_t{std::max(step.width, step.span)} * region_.tile_rows);
    }
    std::multimap<size_t, std::pair<size_t, std::byte*>> buffers;  // by size, each with the last step that uses it
    for (size_t i = 0; i < values_.size(); ++i) {
      const Step& step = region_.steps[i];
      const size_t bytes = step.kind <= Kind::product ? region_.tile_rows * step.width * size_of(step.node.dtype) : 0;
      const auto [begin, end] = buffers.equal_range(bytes);
      auto buffer = std::find_if(begin, end, [&](const auto& entry) { return entry.second.first < i; });
      if (buffer == end) buffer = buffers.emplace(bytes, std::pair(i, allocate(bytes)));
      buffer->second.first = std::max(i, last_use[i]);
      buffers_.push_back(buffer->second.second);
    }
    for (const Region::Total& total : region_.totals) {
      totals_.push_back(allocate(sizeof(double) * total.lines * total.width));
      most = std::max(most, int64_t{total.lines} * total.width);
    }
    for (std::byte*& spare : spares_) spare = allocate(most * sizeof(double));
  }

  void run_task(int64_t task) {
    const int64_t tiles = ceil_div(region_.rows, region_.tile_rows);
    has_begun_.assign(totals_.size(), false);
    for (int64_t tile = task * tiles / region_.blocks; tile < (task + 1) * tiles / region_.blocks; ++tile) {
      rows_ = {tile * region_.tile_rows, std::min(region_.tile_rows, region_.rows - tile * region_.tile_rows)};
      for (size_t i = 0; i < values_.size(); ++i) run(region_.steps[i], values_[i] = buffers_[i], functors_[i]);
    }
    for (size_t i = 0; i < totals_.size(); ++i) {
      const Region::Total& total = region_.totals[i];
      const DType dtype = total.reduction.compute;
      const int64_t count = int64_t{total.lines} * total.width;
      finish_results(element(total.input, task * count), dtype, totals_[i],
                     is_floating(dtype) ? DType::f64 : DType::i64, count);
    }
  }

 private:
  std::byte* allocate(size_t bytes) {
    constexpr size_t line = 64;
    std::byte* const first = memory_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes + line)).get();
    return first + -reinterpret_cast<uintptr_t>(first) % line;
  }

  std::byte* element(size_t input, int64_t offset) const {
    return static_cast<std::byte*>(call_.input(input).raw_data()) + offset * size_of(call_.input(input).dtype());
  }

  int64_t rows_of(const Step& step) const { return step.has_rows ? rows_.count : 1; }

  Lines lines_of(int value, int64_t row = 0, int64_t column = 0) const {
    const Step& step = region_.steps[value];
    const int64_t across = step.has_rows ? step.width : 0, along = step.width > 1 ? 1 : 0;
    return {values_[value] + (row * across + column * along) * size_of(step.node.dtype), across, along};
  }

  /// A value at every row and column, in `spare` if it is not held so.
  std::byte* spread(int value, int width, std::byte* spare) const {
    const Step& step = region_.steps[value];
    if (step.has_rows && step.width == width) return values_[value];
    move_lines(size_of(step.node.dtype), {spare, width, 1}, lines_of(value), rows_.count, width);
    return spare;
  }

  /// Calls `body(offset, row, column, rows, columns)` for each evenly spaced piece of the step's array.
  template <class Body>
  void for_each_piece(const Step& step, const Body& body) const {
    for_each_stretch(
        step.access.rows, step.has_rows ? rows_ : Range{0, 1}, [&](int64_t row, int64_t start, int64_t rows) {
          for_each_stretch(step.access.columns, {0, step.width}, [&](int64_t column, int64_t offset, int64_t columns) {
            body(start + offset, row, column, rows, columns);
          });
        });
  }

  void apply(const Step& step, std::byte* out, const LoopFunction& functor) const {
    const Formula::Node& node = step.node;
    const int64_t rows = rows_of(step), count = rows * step.width;
    ElementwiseLoop loop{
        1, static_cast<int>(node.operands.size()), count, {count}, node.compute, {out, node.dtype, {1}}, {}, {}};
    for (int i = 0; i < loop.arity; ++i) {
      loop.numbers[i] = node.numbers[i];
      if (node.operands[i] == Formula::Node::number) continue;
      const Step& operand = region_.operand(step, i);
      const bool is_one = rows_of(operand) * operand.width == 1;
      std::byte* const values =
          is_one || !step.has_rows ? values_[node.operands[i]] : spread(node.operands[i], step.width, spares_[i]);
      loop.in[i] = {values, operand.node.dtype, {is_one ? 0 : 1}};
    }
    functor(loop);
  }

  FloatMatrix matrix(int value, std::byte* spare) const {
    const int width = region_.steps[value].width;
    return {reinterpret_cast<float*>(spread(value, width, spare)), rows_.count, width, width};
  }

  void multiply(const Step& step, std::byte* out) {
    const Region::Weight& weight = region_.weights[step.index];
    const FloatMatrix stored{reinterpret_cast<float*>(element(weight.input, 0)), weight.rows, weight.columns,
                             weight.stride};
    const bool has_bias = step.node.operands.size() > 1;
    if (has_bias)
      move_lines(sizeof(float), {spares_[1], step.width, 1}, lines_of(step.node.operands[1]), 1, step.width);
    multiply_floats(reinterpret_cast<float*>(out), matrix(step.node.operands[0], spares_[0]),
                    step.is_turned ? stored : stored.turned(),
                    has_bias ? reinterpret_cast<float*>(spares_[1]) : nullptr, scratch_);
  }

  void add_to_total(const Step& step) {
    const Region::Total& total = region_.totals[step.index];
    const int first = step.node.operands[0];
    if (total.is_outer) {
      multiply_floats(reinterpret_cast<float*>(spares_[2]), matrix(first, spares_[0]).turned(),
                      matrix(step.node.operands[1], spares_[1]), nullptr, scratch_);
    } else {
      reduce_lines(total.reduction, spares_[2], spread(first, step.width, spares_[0]), rows_.count, step.width, false);
    }
    gather_totals(total.reduction, totals_[step.index], spares_[2], int64_t{total.lines} * total.width,
                  !has_begun_[step.index]);
    has_begun_[step.index] = true;
  }

  void run(const Step& step, std::byte*& out, const LoopFunction& functor) {
    const Formula::Node& node = step.node;
    const size_t bytes = size_of(node.dtype);
    const auto in_memory = [&](int64_t offset) {
      return Lines{element(step.access.input, offset), step.access.rows[0].stride, step.access.columns[0].stride};
    };
    const auto in_tile = [&](int64_t row, int64_t column) {
      return Lines{out + (row * step.width + column) * bytes, step.width, 1};
    };
    switch (step.kind) {
      case Kind::load:
        if (step.access.is_plain(step.width) && step.access.rows[0].stride == (step.has_rows ? step.width : 0)) {
          out = element(step.access.input, rows_.first * step.access.rows[0].stride);
          return;
        }
        return for_each_piece(step, [&](int64_t offset, int64_t row, int64_t column, int64_t rows, int64_t columns) {
          move_lines(bytes, in_tile(row, column), in_memory(offset), rows, columns);
        });
      case Kind::store:
        return for_each_piece(step, [&](int64_t offset, int64_t row, int64_t column, int64_t rows, int64_t columns) {
          move_lines(bytes, in_memory(offset), lines_of(node.operands[0], row, column), rows, columns);
        });
      case Kind::column:
        return std::iota(reinterpret_cast<float*>(out), reinterpret_cast<float*>(out) + step.width, 0.0F);
      case Kind::functor: return apply(step, out, functor);
      case Kind::dropout: {
        const bool has_base = call_.has_input(step.access.input);
        return drop_on_cpu(node.dtype, out, spread(node.operands[0], step.width, spares_[0]), rows_.first * step.width,
                           1, rows_.count * step.width, node.dropout,
                           has_base ? reinterpret_cast<int64_t*>(element(step.access.input, 0)) : nullptr);
      }
      case Kind::rearrange:
        for (int64_t k = 0, at = 0; k < std::ssize(step.pieces); at += step.pieces[k++].count) {
          Lines from = lines_of(node.operands[k], 0, step.pieces[k].first);
          from.along *= step.pieces[k].step;
          move_lines(bytes, in_tile(0, at), from, rows_.count, step.pieces[k].count);
        }
        return;
      case Kind::reduce:
        reduce_lines(node, spares_[1], spread(node.operands[0], step.span, spares_[0]), rows_.count, step.span, true);
        return finish_results(out, node.dtype, spares_[1], node.compute, rows_.count, node.divisor);
      case Kind::product: return multiply(step, out);
      case Kind::check:
        for (int64_t row = 0; row < rows_.count; ++row)
          node.check(*static_cast<int64_t*>(lines_of(node.operands[0], row).data), rows_.first + row);
        return;
      case Kind::total:
      case Kind::outer: return add_to_total(step);
    }
  }

  const Call& call_;
  const Region& region_;
  std::vector<std::unique_ptr<std::byte[]>> memory_;
  std::vector<std::byte*> values_, buffers_, totals_;  // a value is in its buffer, or where it was loaded from
  std::byte* spares_[max_operands] = {};
  std::vector<LoopFunction> functors_;
  std::vector<bool> has_begun_;
  std::vector<std::byte> scratch_;
  Range rows_;
};

}  // namespace

void run_region_on_cpu(const Call& call) {
  parallel_for(region_of(call)->blocks, 1, [&](int64_t begin, int64_t end) {
    TileRunner runner(call);
    for (int64_t task = begin; task < end; ++task) runner.run_task(task);
  });
}

}  // namespace kiln::detail
