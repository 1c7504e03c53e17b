// Writes the CUDA source of a fusion out of the parts in device.cuh, together with the words that it will be given.
#include <algorithm>

#include "fusion.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

using Array = Formula::Array;
using Node = Formula::Node;

/// The device headers, with stand-ins for the two that philox.h takes a few names from.
std::span<const rtc::Header> fusion_headers() {
  static const auto* const headers = [] {
    auto* const all = new std::vector(device_headers().begin(), device_headers().end());
    all->push_back({"kiln/random.h", "namespace kiln { struct RandomState { uint64_t seed, draw; }; }\n"});
    all->push_back({"kiln/tensor.h", "namespace kiln { struct Tensor {}; struct Device; }\n"});
    return all;
  }();
  return *headers;
}

/// Where `item` is in the list, to which it is added if need be.
template <class T>
size_t place_in(std::vector<T>& list, const T& item) {
  const auto place = static_cast<size_t>(std::ranges::find(list, item) - list.begin());
  if (place == list.size()) list.push_back(item);
  return place;
}

uint64_t word_of(Scalar number, DType compute) {
  if (compute == DType::f32) return bit_cast<uint32_t>(number.as<float>());
  return compute == DType::f64 ? bit_cast<uint64_t>(number.as<double>()) : number.as<uint64_t>();
}

bool has_whole_rows(const Array& array, int width) { return array.walk.size() == 1 || array.walk[0].size % width == 0; }

bool is_packed(const Array& array, int width) {
  const auto keeps_alignment = [&](const Formula::Axis& axis) { return axis.stride % width == 0; };
  return width == 1 || (array.walk[0].stride == 1 && has_whole_rows(array, width) &&
                        std::all_of(array.walk.begin() + 1, array.walk.end(), keeps_alignment) &&
                        is_aligned(array.tensor, std::min<size_t>(16, width * size_of(array.tensor.dtype()))));
}

const char* access_to(const Array& array, int width) {
  if (is_packed(array, width)) return "packed";
  return array.walk[0].stride == 0 && has_whole_rows(array, width) ? "repeated" : "scattered";
}

/// The offset of position `i`. The compiler turns division by these constants into multiplication.
std::string offset_in(const Array& array) {
  std::string sum;
  int64_t inner = 1;
  for (const Formula::Axis& axis : array.walk) {
    const std::string wrap = &axis == &array.walk.back() ? "" : concat(" % ", axis.size, 'U');
    if (axis.stride != 0) sum += concat(sum.empty() ? "" : " + ", "i / ", inner, 'U', wrap, " * ", axis.stride, 'U');
    inner *= axis.size;
  }
  return sum.empty() ? "0" : sum;
}

/// One formula's source, and its words.
class FormulaWriter {
 public:
  FormulaWriter(const Formula& formula, std::vector<const Op*>& functors, FusedKernel& kernel)
      : formula_(formula), functors_(functors), kernel_(kernel), first_word_(kernel.words.size()) {
    std::vector<const Array*> arrays;
    for (const Node& node : formula.nodes) {
      if (node.kind == Node::Kind::load) arrays.push_back(&node.array);
    }
    for (const Formula::Store& store : formula.stores) arrays.push_back(&store.array);
    bool is_large = formula.count > INT32_MAX;
    for (const Array* array : arrays) {
      if (size_of(array->tensor.dtype()) <= 2) width_ = 8;
      int64_t last = 0;
      for (const Formula::Axis& axis : array->walk) last += (axis.size - 1) * axis.stride;
      is_large = is_large || last > INT32_MAX;
    }
    index_ = is_large ? "uint64_t" : "uint32_t";
    const auto packs = [&](const Formula::Store& store) { return is_packed(store.array, width_); };
    if (formula.count < width_ || !std::ranges::all_of(formula.stores, packs)) width_ = 1;
  }

  unsigned blocks() const {
    return static_cast<unsigned>(formula_.fold ? ceil_div(formula_.fold->parts.numel() / width_, lanes)
                                               : ceil_div(formula_.count / width_, FusedKernel::threads));
  }

  /// The members of a struct whose `block(words, block)` runs the formula. All loads are issued first.
  std::string write() {
    word(formula_.count);
    if (formula_.fold)
      kernel_.words.insert(kernel_.words.end(), {static_cast<uint64_t>(formula_.fold->parts.numel()), 0});
    std::string loads, rest;
    for (size_t i = 0; i < formula_.nodes.size(); ++i) {
      (formula_.nodes[i].kind == Node::Kind::load ? loads : rest) +=
          concat("    const auto v", i, " = ", value(static_cast<int>(i)), ";\n");
    }
    for (const Formula::Store& store : formula_.stores) {
      rest += concat("    cuda::store(address<", type_in_source(store.array.tensor.dtype()), ">(", address_word(),
                     ") + (", offset_in(store.array), "), v", store.node, ");\n");
    }
    if (formula_.fold) {
      kernel_.address_words.push_back(first_word_ + 2);
      rest += concat("    return v", formula_.fold->node, ";\n");
    }
    return concat("  template <int W>\n  static __forceinline__ auto run(const uint64_t* w, ", index_, " i) {\n", loads,
                  rest, "  }\n  template <class Self>\n",
                  "  static __forceinline__ void block(const uint64_t* w, unsigned b) { ", block_runner(),
                  "(w, b); }\n");
  }

 private:
  static constexpr int lanes = 32;

  std::string block_runner() const {
    const std::string common = concat("block<Self, ", index_, ", ", width_, ", ");
    if (!formula_.fold) return concat("run_", common, formula_.count % width_ != 0 ? "true>" : "false>");
    return concat("run_folding_", common, type_in_source(formula_.fold->parts.dtype()), ", ",
                  FusedKernel::threads / lanes, '>');
  }

  std::string word(uint64_t contents) {
    kernel_.words.push_back(contents);
    return concat("w[", kernel_.words.size() - 1 - first_word_, ']');
  }

  std::string address_word() {
    kernel_.address_words.push_back(kernel_.words.size());
    return word(0);
  }

  std::string value(int index) {
    const Node& node = formula_.nodes[index];
    if (node.kind == Node::Kind::load) {
      return concat("read<", type_in_source(node.dtype), ", W, Access::", access_to(node.array, width_), ">(",
                    address_word(), ", i, [](", index_, " i) { return ", offset_in(node.array), "; })");
    }
    std::string text = node.kind == Node::Kind::dropout ? dropped(node) : computed(node);
    const auto uses_it = [&](const Node& other) { return std::ranges::count(other.operands, index) > 0; };
    const bool is_wide = node.dtype == DType::f32 || node.dtype == DType::f64;
    if (!is_wide || std::ranges::none_of(formula_.nodes, uses_it)) return text;
    return concat("rounded(", text, ", ", word(word_of(-0.0, node.dtype)), ')');
  }

  std::string computed(const Node& node) {
    const char* const compute = type_in_source(node.compute);
    std::string text = concat("compute<Functor", place_in(functors_, node.op), ", ", compute, ", ",
                              type_in_source(node.dtype), ", W>(");
    for (size_t i = 0; i < node.operands.size(); ++i) {
      text += i > 0 ? ", " : "";
      text += node.operands[i] != Node::number
                  ? concat('v', node.operands[i])
                  : concat("splat<W>(number<", compute, ">(", word(word_of(node.numbers[i], node.compute)), "))");
    }
    return text + ')';
  }

  std::string dropped(const Node& node) {
    const std::string base = address_word();
    word(node.dropout.state.seed);
    word(node.dropout.state.draw);
    word(static_cast<uint32_t>(node.dropout.p * 0x1p31));
    word(word_of(node.dropout.p < 1 ? 1 / (1 - node.dropout.p) : 0, node.compute));
    return concat("drop(v", node.operands[0], ", &", base, ", i)");
  }

  const Formula& formula_;
  std::vector<const Op*>& functors_;
  FusedKernel& kernel_;
  size_t first_word_;
  int width_ = 4;
  const char* index_ = nullptr;
};

std::string kernel_body(size_t formulas, size_t kinds) {
  if (formulas == 1) return "  Formula0::block<Formula0>(words.at + 1, blockIdx.x);\n";
  std::string text = concat("  const Share share = find_share(words.at, ", formulas, ");\n");
  for (size_t kind = 0; kind < kinds; ++kind) {
    text += concat("  if (share.kind == ", kind, ") Formula", kind, "::block<Formula", kind,
                   ">(words.at + share.first_word, share.block);\n");
  }
  return text;
}

}  // namespace

// The words begin with a directory, as `find_share` reads it. Formulas with the same text share their code.
FusedKernel generate_kernel(const std::vector<Formula>& formulas) {
  FusedKernel kernel;
  kernel.words.resize(formulas.size());
  std::vector<const Op*> functors;
  std::vector<std::string> kinds;
  for (size_t i = 0; i < formulas.size(); ++i) {
    const uint64_t first_word = kernel.words.size();
    FormulaWriter writer(formulas[i], functors, kernel);
    const uint64_t kind = place_in(kinds, writer.write());
    kernel.words[i] = kernel.blocks | kind << 32 | first_word << 48;
    kernel.blocks += writer.blocks();
  }

  std::string text = "#include \"src/formula/device.cuh\"\n#include \"kiln/kernel/math.h\"\nusing namespace kiln;\n";
  for (size_t i = 0; i < functors.size(); ++i)
    text += functor_definition(concat("Functor", i), functor_for(functors[i]).text);
  text += "namespace kiln::detail::fused {\n";
  for (size_t i = 0; i < kinds.size(); ++i) text += concat("struct Formula", i, " {\n", kinds[i], "};\n");
  text += concat("struct Words { uint64_t at[", kernel.words.size(), "]; };\n",
                 "extern \"C\" __global__ void __launch_bounds__(", FusedKernel::threads,
                 ") fused(const __grid_constant__ Words words) {\n  wait_for_earlier_kernels();\n",
                 kernel_body(formulas.size(), kinds.size()), "}\n}\n");
  kernel.source = {.text = std::move(text), .headers = fusion_headers()};
  return kernel;
}

}  // namespace kiln::detail
