// Writes the CUDA source of a fusion out of the parts in device.cuh, together with the words that it will be given.
#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "holding.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"
#include "writer.h"

namespace kiln::detail {
namespace {

using Array = Formula::Array;
using Node = Formula::Node;

const char* index_type(const Formula& formula) {
  int64_t most = formula.count();
  Formula::for_each_array(formula, [&](const Array& array) {
    int64_t last = array.offset;
    for (int axis = 0; axis < formula.sizes.rank(); ++axis) last += (formula.sizes[axis] - 1) * array.strides[axis];
    most = std::max(most, last);
  });
  return most > INT32_MAX ? "uint64_t" : "uint32_t";
}

/// One formula's source, and its words.
class FormulaWriter : KernelWriter {
 public:
  FormulaWriter(const Formula& formula, std::vector<const Op*>& functors, FusedKernel& kernel)
      : FormulaWriter(formula, matrix_of(formula), gpu_tile(formula, matrix_of(formula)), functors, kernel) {}
  FormulaWriter(const Formula& formula, const Matrix& matrix, const GpuTile& tile, std::vector<const Op*>& functors,
                FusedKernel& kernel)
      : KernelWriter(functors, kernel),
        formula_(formula),
        matrix_(matrix),
        tile_(tile),
        has_totals_(has_totals(formula, matrix_)),
        index_(index_type(formula)) {}

  int64_t blocks() const { return tile_.column_tiles * (has_totals_ ? formula_.parts : tile_.chunks); }
  /// Such blocks must all run at once, two on each multiprocessor.
  bool needs_registers() const { return has_totals_ && matrix_.holds_rows; }

  /// The members of a struct whose `block(words, block)` runs the formula.
  std::string write() {
    word(formula_.count(matrix_.rows) * 2 + (formula_.runs_backwards ? 1 : 0));
    if (has_totals_) parts_ = word(formula_.parts);
    return concat(constants(), "  static __forceinline__ void block(const uint64_t* w, unsigned block) {\n    Tile<I, ",
                  matrix_.column_count, ", ", matrix_.is_turned, ", ", matrix_.holds_rows, ", W, S, ",
                  tile_.column_lanes, "> tile(w[0], block);\n",
                  chunks(has_totals_ ? "tile.next_chunk(" + parts_ + ')' : "false"), "  }\n");
  }

  /// The members of a struct whose `finish(words, held)` runs it on the tile that a host holds.
  std::string write_held(const Host& host, const Segments& segments) {
    holder_ = &host;
    first_column_ = segments.first;
    return concat(
        constants(),
        "  template <class Held>\n  static __forceinline__ void finish(const uint64_t* w, const Held& held) {\n",
        "    HeldTile<Held, I, ", matrix_.column_count, ", W, S, ", tile_.column_lanes, ", ", segments.first, ", ",
        segments.stride, ", ", segments.count, "> tile(held);\n",
        has_totals_ ? "" : "    if (tile.is_empty()) return;\n", chunks("tile.next_chunk()"), "  }\n");
  }

  /// The members of a struct for the `FormulaStore` of epilogue.cuh or, given the node that it yields, for a
  /// `FormulaLoad`. That has many positions under way, and so leaves small arrays in the cache until it needs them.
  std::string write_hosted(const Host& host, std::optional<int> yielded) {
    const int gates = host.count_gates(formula_);
    std::string members, loads, rest, stores;
    for (int i = 0; i < std::ssize(formula_.nodes); ++i) {
      const Node& node = formula_.nodes[i];
      std::string text = value(node);  // even what the host gives has a word, as each input of the call does
      if (host.gives(node)) {
        text = concat("given[", gates > 1 ? node.array.offset * gates / host.call.output().size(-1) : 0, ']');
      } else if (node.kind == Node::Kind::load && (!yielded || node.array.axes() == formula_.all_axes())) {
        members += concat(" Values<", type_in_source(node.dtype), ", W, S> v", i, ';');
        loads += concat("      ", std::exchange(text, concat("loaded.v", i)), ",\n");
      }
      rest += concat("      const auto v", i, " = ", text, ";\n");
    }
    for (const Formula::Store& store : formula_.stores) stores += stored(store);
    rest += yielded ? concat("    if (stores) {\n", stores, "    }\n    return v", *yielded, ";\n") : stores;
    const std::string given = concat("const Values<", type_in_source(host.call.output().dtype()), ", W, S>* given");
    return concat("  static constexpr int W = ", tile_.width, ", S = 1;\n  using I = ", index_,
                  ";\n  using Piece = Tile<I, 1, true, false, W, S, 1, true>;\n  struct Loaded {", members, " };\n",
                  "  static __forceinline__ Loaded load(const uint64_t* w, const Piece& tile) {\n    return {\n", loads,
                  "    };\n  }\n  static __forceinline__ auto finish(const uint64_t* w, const Piece& tile, ",
                  yielded ? "bool stores" : given, ", const Loaded& loaded) {\n", rest, "  }\n");
  }

 private:
  std::string constants() const {
    return concat("  static constexpr int W = ", tile_.width, ", S = ", tile_.slots, ";\n  using I = ", index_, ";\n");
  }

  /// The loop over a block's chunks. Loads are issued first, but for those that are the same for all rows, which wait
  /// in the cache and need hold no registers.
  std::string chunks(const std::string& goes_on) {
    std::string before, loads, rest, after;
    for (int i = 0; i < std::ssize(formula_.nodes); ++i) {
      const Node& node = formula_.nodes[i];
      if (matrix_.is_total(node)) {
        before += concat("    auto t", i, " = everywhere<W, S>(", identity_of(node), ");\n");
        rest += concat("      tile.template gather<", name_of(node.reducer), ">(t", i, ", v", node.operands[0], ");\n");
        const std::string total = concat("tile.template down_columns<", name_of(node.reducer), ">(t", i, ')');
        after += concat("    const auto v", i, " = ", finished(node, total), ";\n");
        continue;
      }
      const bool is_early =
          node.kind == Node::Kind::load && (matrix_.rows == 0 || node.array.axes() != matrix_.columns);
      (is_early ? loads : rest) += concat("      const auto v", i, " = ", value(node), ";\n");
    }
    for (const Formula::Store& store : formula_.stores)
      (matrix_.is_total(formula_.nodes[store.node]) ? after : rest) += stored(store);
    return concat(before, holder_ != nullptr ? "#pragma unroll 1\n" : "", "    do {\n", loads, prefetches_, rest,
                  "    } while (", goes_on, ");\n", after);
  }

  std::string number(Scalar value, DType compute) {
    return concat("everywhere<W, S>(", number_word(value, compute), ')');
  }

  std::string access(const Array& array) const {
    return concat(is_packed(array, tile_.width), ", ", array.strides[-1]);
  }

  /// Whether the two take turns at one run of elements, as the halves of an interleaved rotation do.
  bool are_woven(const Array& one, Array other) const {
    other.offset ^= 1;
    if (one.strides[-1] != 2 || one.axes() != formula_.all_axes() || other != one) return false;
    other.offset &= ~1;
    other.strides[-1] = 1;
    return is_packed(other, 2 * tile_.width);
  }

  std::string walk(const Array& array) const {
    return concat("[](I r, I c) -> I { return 0", offset_along(runs_of(formula_, array, matrix_.rows), "r"),
                  offset_along(runs_of(formula_, array, matrix_.columns), "c"), "; }");
  }

  static std::string call(std::string_view functor, DType compute, DType result, std::string_view operands) {
    return concat("compute<", functor, ", ", type_in_source(compute), ", ", type_in_source(result), ">(", operands,
                  ')');
  }

  std::string finished(const Node& node, const std::string& result) {
    if (node.divisor == 1) return call("Keep", node.compute, node.dtype, result);
    return call("Divide", node.compute, node.dtype, concat(result, ", ", number(node.divisor, node.compute)));
  }

  std::string value(const Node& node) {
    if (node.kind == Node::Kind::load) return loaded(node);
    if (node.kind == Node::Kind::position)
      return concat("tile.template numbered<", node.array.strides[-1], ", ", node.array.offset, ">(", walk(node.array),
                    ')');
    if (node.kind == Node::Kind::check) {
      return concat("tile.template checked<", node.array.strides[-1], ", ", node.array.offset, ", ", node.limit, ">(v",
                    node.operands[0], ", &", error_words(node), ", ", walk(node.array), ')');
    }
    if (node.kind == Node::Kind::reduction) {
      return finished(node, concat("tile.template along_rows<", name_of(node.reducer), ">(v", node.operands[0], ", ",
                                   identity_of(node), ')'));
    }
    std::string text = node.kind == Node::Kind::dropout ? dropped(node) : computed(node);
    const std::string zero = rounding_zero(node);
    if (zero.empty()) return text;
    return call("Sum", node.dtype, node.dtype, concat(text, ", everywhere<W, S>(", zero, ')'));
  }

  std::string loaded(const Node& node) {
    const std::string type = type_in_source(node.dtype), address = address_word();
    const bool is_woven = std::ranges::any_of(formula_.nodes, [&](const Node& other) {
      return other.kind == Node::Kind::load && are_woven(node.array, other.array);
    });
    const std::string reading = is_woven ? concat("true, 2, ", node.array.offset % 2) : access(node.array) + ", 0";
    if (holder_ != nullptr && holder_->gives(node)) {
      return concat("tile.template read_held<", type, ", ", reading, ", ", node.array.offset - first_column_, ">(",
                    walk(node.array), ')');
    }
    // The totals' registers leave too few warps to keep memory busy.
    if (holder_ == nullptr && needs_registers() && node.array.axes() == formula_.all_axes())
      prefetches_ +=
          concat("      tile.template prefetch<", type, ">(", address, ", ", parts_, ", ", walk(node.array), ");\n");
    return concat("tile.template read<", type, ", ", reading, ">(", address, ", ", walk(node.array), ')');
  }

  std::string computed(const Node& node) {
    std::string operands;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      operands += i > 0 ? ", " : "";
      operands +=
          node.operands[i] != Node::number ? concat('v', node.operands[i]) : number(node.numbers[i], node.compute);
    }
    return call(functor_name(node.op), node.compute, node.dtype, operands);
  }

  std::string dropped(const Node& node) {
    const std::string base = address_word();
    return concat("tile.template drop<", access(node.array), ">(v", node.operands[0], ", ", base, ", &",
                  dropout_words(node), ", ", walk(node.array), ')');
  }

  std::string stored(const Formula::Store& store) {
    const auto odd =
        std::ranges::find_if(formula_.stores, [&](const auto& other) { return are_woven(store.array, other.array); });
    if (odd != formula_.stores.end()) {
      const std::string address = address_word();
      if (store.array.offset % 2 == 1) return {};
      return concat("      tile.weave(", address, ", v", store.node, ", v", odd->node, ", ", walk(store.array), ");\n");
    }
    const Axes axes = store.array.axes();
    return concat("      tile.template write<", access(store.array), ", ", (axes & matrix_.rows) != 0, ", ",
                  (axes & matrix_.columns) != 0, ">(", address_word(), ", ", store.part_stride, ", v", store.node, ", ",
                  walk(store.array), ");\n");
  }

  const Formula& formula_;
  Matrix matrix_;
  GpuTile tile_;
  bool has_totals_;
  const char* index_;
  std::string parts_, prefetches_;
  const Host* holder_ = nullptr;
  int64_t first_column_ = 0;
};

std::string kernel_body(size_t formulas, size_t kinds) {
  if (formulas == 1) return "  Formula0::block(words.at + 1, blockIdx.x);\n";
  std::string text = concat("  const Share share = find_share(words.at, ", formulas, ");\n");
  for (size_t kind = 0; kind < kinds; ++kind) {
    text +=
        concat("  if (share.kind == ", kind, ") Formula", kind, "::block(words.at + share.first_word, share.block);\n");
  }
  return text;
}

/// The host's kernels, which need a `Store`. `load` is the text of any further argument.
std::string kernels_of(const EpiloguePlan& plan, const std::string& load) {
  std::string text;
  for (size_t i = 0; i < plan.bodies.size(); ++i) {
    const KernelBody& body = plan.bodies[i];
    text +=
        concat("extern \"C\" __global__ void __launch_bounds__(", body.threads, ", ", body.blocks_per_multiprocessor,
               body.cluster > 1 ? concat(") __cluster_dims__(", body.cluster) : "", ") fused", i,
               "(const __grid_constant__ ", body.arguments, " arguments, const __grid_constant__ Store store) {\n  ",
               body.function, "(arguments, store", load, ");\n}\n");
  }
  return text;
}

FusedKernel generate_holding_kernel(const FormulaList& formulas, const Host& host) {
  FusedKernel kernel;
  std::vector<const Op*> functors;
  std::string text, finishes;
  for (size_t i = 0; i < formulas.size(); ++i) {
    const Segments segments = find_segments(formulas[i], host).value();
    finishes += concat(" Formula", i, "::finish(words + ", kernel.words.size(), ", held);");
    FormulaWriter writer(formulas[i], segments.matrix, held_tile(formulas[i], segments.matrix), functors, kernel);
    text += concat("struct Formula", i, " {\n", writer.write_held(host, segments), "};\n");
  }
  text += concat("struct Store {\n  uint64_t words[", kernel.words.size(), "];\n",
                 "  __forceinline__ void finish(const auto& held) const {", finishes, " }\n};\n",
                 kernels_of(host.plan, ""));
  kernel.source = source_of({"src/formula/held_tile.cuh", host.plan.header}, functors, text);
  return kernel;
}

}  // namespace

size_t count_words(const Formula& formula) {
  constexpr size_t of_dropout = 6, of_check = sizeof(IndexError) / sizeof(uint64_t);
  const bool reduces = formula.reduces();
  const bool rounds = std::ranges::any_of(formula.nodes, &Node::must_round);
  size_t words = 2 + (reduces ? 1 : 0) + (rounds ? 1 : 0) + formula.stores.size();  // with its entry in the directory
  for (const Node& node : formula.nodes) {
    words += node.kind == Node::Kind::dropout ? of_dropout : node.has_input() || node.divisor != 1 ? 1 : 0;
    words += node.error ? of_check : 0;
    words += std::ranges::count(node.operands, Node::number);
  }
  return words;
}

// The words begin with a directory, as `find_share` reads it. Formulas with the same text share their code.
FusedKernel generate_kernel(const FormulaList& formulas) {
  FusedKernel kernel;
  kernel.words.resize(formulas.size());
  std::vector<const Op*> functors;
  std::vector<std::string> kinds;
  bool needs_registers = false;
  for (size_t i = 0; i < formulas.size(); ++i) {
    const uint64_t first_word = kernel.words.size();
    FormulaWriter writer(formulas[i], functors, kernel);
    const uint64_t kind = place_in(kinds, writer.write());
    kernel.words[i] = kernel.blocks | kind << 32 | first_word << 48;
    kernel.blocks += static_cast<unsigned>(writer.blocks());
    needs_registers = needs_registers || writer.needs_registers();
  }

  std::string text;
  for (size_t i = 0; i < kinds.size(); ++i) text += concat("struct Formula", i, " {\n", kinds[i], "};\n");
  text += concat("struct Words { uint64_t at[", kernel.words.size(), "]; };\n",
                 "extern \"C\" __global__ void __launch_bounds__(block_threads", needs_registers ? ", 2" : "",
                 ") fused(const __grid_constant__ Words words) {\n  wait_for_earlier_kernels();\n",
                 kernel_body(formulas.size(), kinds.size()), "}\n");
  kernel.source = source_of({"src/formula/device.cuh"}, functors, text);
  return kernel;
}

// The places are the rows of a matrix with one column.
FusedKernel generate_kernel(const Fusion& fusion) {
  if (fusion.host == nullptr) return generate_kernel(fusion.formulas);
  const Host& host = *fusion.host;
  const EpiloguePlan& plan = host.plan;
  if (plan.held_tiles > 0) return generate_holding_kernel(fusion.formulas, host);
  FusedKernel kernel;
  std::vector<const Op*> functors;
  const auto write = [&](size_t index, int width, std::optional<int> yielded) {
    const Formula& formula = fusion.formulas[index];
    const Matrix matrix{0, formula.all_axes(), 1, formula.count(), false, true};
    const GpuTile tile{static_cast<int>(std::gcd<int64_t>(width, formula.sizes[-1])), 1, 1, 1, 1};
    FormulaWriter writer(formula, matrix, tile, functors, kernel);
    return concat("struct Formula", index, " {\n", writer.write_hosted(host, yielded), "};\n");
  };
  const int places = static_cast<int>(std::bit_ceil<unsigned>(host.count_gates(fusion.formulas.front())));
  std::string text = write(0, plan.width / places, {}), load;
  if (host.loaded_node) {
    load = concat(", FormulaLoad<Formula1, ", type_in_source(host.call.input(0).dtype()), ", ", plan.load_width,
                  ">{store.words + ", kernel.words.size(), '}');
    text += write(1, plan.load_width, host.loaded_node);
  }
  text += concat("using Store = FormulaStore<Formula0, ", places, ", ", kernel.words.size(), ">;\n");
  text += kernels_of(plan, load);
  kernel.source = source_of({"src/formula/epilogue.cuh", plan.header}, functors, text);
  return kernel;
}

}  // namespace kiln::detail
