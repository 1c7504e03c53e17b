// Writes the CUDA source of a region out of the parts in device.cuh: a line for each step.
#include <algorithm>
#include <numeric>

#include "../formula/writer.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/require.h"
#include "layout.h"

namespace kiln::detail {
namespace {

class RegionWriter : KernelWriter {
  using Step = Region::Step;
  using Kind = Step::Kind;

 public:
  RegionWriter(const Region& region, const TensorList& inputs, std::vector<const Op*>& functors, FusedKernel& kernel)
      : KernelWriter(functors, kernel),
        region_(region),
        inputs_(inputs),
        layout_(region, region.shape, region.blocks * region.tile_rows < region.rows),
        names_(region.steps.size()) {
    for (size_t i = 0; i < inputs.size(); ++i) address_word();  // so an input's address is w[its number]
  }

  /// The kernel's body.
  std::string write() {
    const BlockShape& shape = region_.shape;
    const bool has_tail = region_.rows % shape.rows() != 0 || region_.blocks * shape.rows() > region_.rows;
    std::string before =
        concat("  using Tile = RowTile<", shape.strips, ", ", shape.warps_down, ", ", shape.warps_across, ", ",
               has_tail, ", ", shape.unroll, ">;\n  Tile tile(", word(region_.rows), ");\n");
    std::string early, rest, after, awaited = "    tile.await_weights();\n";
    for (size_t i = 0; i < region_.weights.size(); ++i) {
      const auto [input, rows, columns, stride, dtype] = region_.weights[i];
      const int64_t widest = widest_move(input, columns, rows > 1 ? stride : 0) * static_cast<int64_t>(size_of(dtype));
      const int64_t bytes = widest == 8 ? 4 : widest;
      before += concat(declared(concat('W', i), dtype, layout_.weights[i], true), "  tile.fetch<", rows, ", ", columns,
                       ", ", rows > 1 ? stride : 0, ", ", bytes, ">(W", i, ", w[", input, "]);\n");
      if (dtype == DType::f32 && layout_.loops) awaited += concat("    tile.round_weight<", bytes, ">(W", i, ");\n");
    }
    if (layout_.loops) before += std::exchange(awaited, "") + "  __syncthreads();\n";
    std::vector<size_t> last_use(region_.totals.size());
    for (size_t i = 0; i < region_.steps.size(); ++i) {
      if (region_.steps[i].kind >= Kind::total) last_use[region_.steps[i].index] = i;
    }
    for (size_t i = 0; i < region_.totals.size(); ++i) before += started_total(i);
    for (size_t i = 0; i < region_.steps.size(); ++i) {
      const Step& step = region_.steps[i];
      const ChipLayout::Step& placed = layout_.steps[i];
      if (placed.follows_barrier || placed.exchange) rest += std::exchange(awaited, "");
      if (placed.follows_barrier) rest += "    __syncthreads();\n";
      for (const int value : placed.rereads) {
        names_[value] = concat('v', value, '_', i);
        rest +=
            concat("    const auto ", names_[value], " = tile.get<", region_.steps[value].width, ">(B", value, ");\n");
      }
      names_[i] = concat('v', i);
      if (placed.exchange) before += declared(concat('X', i), step.node.compute, placed.exchange);
      (placed.is_early ? early : rest) += concat("    ", line(i), ";\n");
      if (step.kind == Kind::load && step.has_rows && layout_.loops) early += prefetch(step);
      if (step.kind == Kind::outer && last_use[step.index] == i)
        (layout_.loops ? after : rest) +=
            concat("    t", step.index, ".store(w[", region_.totals[step.index].input, "]);\n");
      if (!placed.buffer) continue;
      before += declared(concat('B', i), step.node.dtype, placed.buffer);
      rest += concat("    tile.put<", step.width, ">(B", i, ", v", i, ");\n");
    }
    return concat(before, "  do {\n", early, rest, "  } while (", layout_.loops ? "tile.next()" : "false", ");\n",
                  after, stored_totals());
  }

 private:
  std::string declared(const std::string& name, DType dtype, const ChipLayout::Buffer& buffer,
                       bool is_weight = false) const {
    return concat("  constexpr Shared<", type_in_source(dtype), ", ", buffer.rows, ", ", buffer.columns, ", ",
                  buffer.pitch, is_weight ? concat(", true, ", layout_.loops) : "", "> ", name, '{', buffer.offset,
                  "};\n");
  }

  static std::string value_type(const Step& step) {
    return concat("Tile::Value<", type_in_source(step.node.dtype), ", ", step.width, ", ", step.has_rows, '>');
  }

  static std::string walk(const Step& step) {
    return concat("[](unsigned r, unsigned c) -> unsigned { return 0", offset_along(step.access.rows, "r"),
                  offset_along(step.access.columns, "c"), "; }");
  }

  /// How many elements of an input one access can move, if it takes stretches of `length`, `stride` apart.
  int64_t widest_move(size_t input, int64_t length, int64_t stride) const {
    const Tensor& tensor = inputs_[input];
    const auto bytes = static_cast<int64_t>(size_of(tensor.dtype()));
    const auto base = reinterpret_cast<int64_t>(storage_of(tensor).data());  // null now means aligned later
    return std::gcd(std::gcd(16 / bytes, base / bytes + impl_of(tensor).offset), std::gcd(length, stride));
  }

  /// Whether each even column and the next are neighbours, from an even offset.
  static bool are_pairs(const Region::Access& access) {
    const auto is_even = [](const Run& run) { return run.stride % 2 == 0; };
    return access.columns[0].stride == 1 && access.columns[0].size % 2 == 0 &&
           std::ranges::all_of(access.rows, is_even) &&
           std::all_of(access.columns.begin() + 1, access.columns.end(), is_even);
  }
  bool is_paired(const Step& step) const { return are_pairs(step.access) && widest_move(step.access.input, 2, 0) == 2; }

  std::string prefetch(const Step& step) const {
    const int64_t stride = step.access.rows[0].stride;
    if (step.access.rows.size() > 1 || stride > 4 * step.width) return {};
    return concat("    tile.prefetch<", stride * size_of(step.node.dtype), ">(w[", step.access.input, "]);\n");
  }

  std::string started_total(size_t i) const {
    const Region::Total& total = region_.totals[i];
    if (total.is_outer) {
      return concat("  Tile::Outer<", total.lines, ", ", total.width, ", ", layout_.totals[i].warps_down, ", ",
                    layout_.totals[i].warps_across, "> t", i, ";\n");
    }
    return concat("  auto t", i, " = Tile::Value<", type_in_source(total.reduction.compute), ", ", total.width,
                  ", false>::of([](int, int, int) { return ", identity_of(total.reduction), "; });\n");
  }

  /// Those that are not of outer products.
  std::string stored_totals() const {
    std::string puts, stores;
    for (size_t i = 0; i < region_.totals.size(); ++i) {
      const Region::Total& total = region_.totals[i];
      if (total.is_outer) continue;
      const char* const reducer = name_of(total.reduction.reducer);
      puts += concat(declared(concat('S', i), total.reduction.compute, layout_.shares[i]), "  tile.put_total<", reducer,
                     ", ", total.width, ">(S", i, ", t", i, ");\n");
      stores += concat("  tile.store_total<", reducer, ">(S", i, ", w[", total.input, "]);\n");
    }
    return puts.empty() ? "" : concat(puts, "  __syncthreads();\n", stores);
  }

  std::string number(Scalar value, DType compute) { return concat("single(", number_word(value, compute), ')'); }

  static std::string applied(std::string_view functor, DType compute, const Step& step, std::string_view operands) {
    return concat("apply<", functor, ", ", type_in_source(compute), ", ", value_type(step), ">(", operands, ')');
  }

  std::string rounded(const Step& step, const std::string& value) {
    const std::string zero = rounding_zero(step.node);
    return zero.empty() ? value : applied("Sum", step.node.dtype, step, concat(value, ", single(", zero, ')'));
  }

  std::string computed(const Step& step) {
    std::string operands;
    for (size_t i = 0; i < step.node.operands.size(); ++i) {
      const int operand = step.node.operands[i];
      operands +=
          concat(i > 0 ? ", " : "", operand >= 0 ? names_[operand] : number(step.node.numbers[i], step.node.compute));
    }
    return rounded(step, applied(functor_name(step.node.op), step.node.compute, step, operands));
  }

  std::string reduced(size_t i, const Step& step, const std::string& operand) {
    const Formula::Node& node = step.node;
    std::string text =
        concat("tile.along_rows<", name_of(node.reducer), ", ", step.span, ">(", operand, ", ", identity_of(node), ')');
    if (layout_.steps[i].exchange)
      text = concat("tile.across_warps<", name_of(node.reducer), ">(X", i, ", ", text, ')');
    if (node.divisor == 1) return applied("Keep", node.compute, step, text);
    return applied("Divide", node.compute, step, concat(text, ", ", number(node.divisor, node.compute)));
  }

  std::string rearranged(size_t i, const Step& step) const {
    std::string text = concat(value_type(step), " v", i, " = {}");
    int at = 0;
    for (size_t k = 0; k < step.pieces.size(); at += step.pieces[k++].count) {
      const auto [first, count, stride] = step.pieces[k];
      const int operand = step.node.operands[k];
      const std::string place = concat(step.width, ", ", at, ", ", count);
      text += region_.steps[operand].width == 1
                  ? concat(";\n    tile.fill<", place, ">(v", i, ", ", names_[operand], ')')
                  : concat(";\n    tile.take<", place, ", ", first, ", ", stride, ">(v", i, ", B", operand, ')');
    }
    return text;
  }

  std::string stored(size_t i, const Step& step, const std::string& operand) const {
    const size_t input = step.access.input;
    const int64_t stride = step.access.rows[0].stride;
    if (!layout_.steps[i].is_copied_out)
      return concat("tile.store<", step.width, ", ", is_paired(step), ">(w[", input, "], ", operand, ", ", walk(step),
                    ')');
    return concat("tile.copy_out<", step.width, ", ", stride, ", ", widest_move(input, step.width, stride), ">(B",
                  step.node.operands[0], ", w[", input, "])");
  }

  std::string line(size_t i) {
    const Step& step = region_.steps[i];
    const std::vector<int>& operands = step.node.operands;
    const std::string first = !operands.empty() && operands[0] >= 0 ? names_[operands[0]] : "";
    const auto defined = [&](const auto&... parts) { return concat("const auto v", i, " = ", parts...); };
    switch (step.kind) {
      case Kind::load:
        return defined("tile.load<", type_in_source(step.node.dtype), ", ", step.width, ", ", step.has_rows, ", ",
                       is_paired(step), ">(w[", step.access.input, "], ", walk(step), ')');
      case Kind::column: return defined("tile.numbered<", step.width, ">()");
      case Kind::functor: return defined(computed(step));
      case Kind::dropout:
        return defined(rounded(step, concat("tile.drop<", step.width, ">(", first, ", w[", step.access.input, "], &",
                                            dropout_words(step.node), ')')));
      case Kind::rearrange: return rearranged(i, step);
      case Kind::reduce: return defined(reduced(i, step, first));
      case Kind::product:
        return defined(layout_.steps[i].is_from_registers ? "tile.multiply_held<" : "tile.multiply<",
                       type_in_source(step.node.dtype), ", ", step.is_turned, ", ", region_.operand(step, 0).width,
                       ", ", step.width, ">(", layout_.steps[i].is_from_registers ? first : concat('B', operands[0]),
                       ", W", step.index, ", ", operands.size() > 1 ? names_[operands[1]] : "single(0.F)", ')');
      case Kind::store: return stored(i, step, first);
      case Kind::check: return concat("tile.check<", step.node.limit, ">(", first, ", &", error_words(step.node), ')');
      case Kind::total:
        return concat("tile.gather<", name_of(region_.totals[step.index].reduction.reducer), ">(t", step.index, ", ",
                      first, ')');
      case Kind::outer: return concat('t', step.index, ".add(B", operands[0], ", B", operands[1], ')');
    }
    return {};
  }

  const Region& region_;
  const TensorList& inputs_;
  ChipLayout layout_;
  std::vector<std::string> names_;  // of the variable that holds each value now
};

}  // namespace

FusedKernel generate_kernel(const Region& region, const TensorList& inputs) {
  FusedKernel kernel;
  kernel.blocks = static_cast<unsigned>(region.blocks);
  std::vector<const Op*> functors;
  const std::string body = RegionWriter(region, inputs, functors, kernel).write();
  kernel.source = source_of({"src/region/device.cuh"}, functors,
                            concat("struct Words { uint64_t at[", kernel.words.size(),
                                   "]; };\nextern \"C\" __global__ void __launch_bounds__(", 32 * region.shape.warps(),
                                   ", ", region.shape.resident,
                                   ") fused(const __grid_constant__ Words words) {\n  const uint64_t* const w = "
                                   "words.at;\n  wait_for_earlier_kernels();\n",
                                   body, "}\n"));
  return kernel;
}

}  // namespace kiln::detail
