#include "writer.h"

#include <array>
#include <bit>

#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

/// The device headers, with stand-ins for those that they take only a few names from.
std::span<const rtc::Header> fusion_headers() {
  static const auto* const headers = [] {
    auto* const all = new std::vector(device_headers().begin(), device_headers().end());
    all->push_back({"kiln/random.h", "namespace kiln { struct RandomState { uint64_t seed, draw; }; }\n"});
    all->push_back({"kiln/tensor.h", "namespace kiln { struct Tensor {}; struct Device; }\n"});
    all->push_back({"kiln/kernel/call.h", "namespace kiln { class Call; }\n"});
    return all;
  }();
  return *headers;
}

uint64_t word_of(Scalar number, DType compute) {
  if (compute == DType::f32) return bit_cast<uint32_t>(number.as<float>());
  return compute == DType::f64 ? bit_cast<uint64_t>(number.as<double>()) : number.as<uint64_t>();
}

}  // namespace

// The compiler turns division by these constants into multiplication.
std::string offset_along(const std::vector<Run>& runs, const char* index) {
  std::string sum;
  int64_t inner = 1;
  for (const Run& run : runs) {
    const std::string wrap = &run == &runs.back() ? "" : concat(" % ", run.size, 'U');
    if (run.stride != 0) sum += concat(" + ", index, " / ", inner, 'U', wrap, " * ", run.stride, 'U');
    inner *= run.size;
  }
  return sum;
}

const char* name_of(Formula::Reducer reducer) {
  return reducer == Formula::Reducer::sum ? "Sum" : reducer == Formula::Reducer::max ? "Max" : "Min";
}

std::string identity_of(const Formula::Node& reduction) {
  const char* const type = type_in_source(reduction.compute);
  if (reduction.reducer == Formula::Reducer::sum) return concat(type, "{0}");
  const bool is_max = reduction.reducer == Formula::Reducer::max;
  if (reduction.compute == DType::i64) return concat(type, is_max ? "{~" : "{", INT64_MAX, "L}");
  return concat(is_max ? "-" : "", "math::infinity<", type, ">()");
}

rtc::Source source_of(const std::vector<std::string>& headers, const std::vector<const Op*>& functors,
                      const std::string& definitions) {
  std::string text;
  for (const std::string& header : headers) text += concat("#include \"", header, "\"\n");
  text += "using namespace kiln;\n";
  for (size_t i = 0; i < functors.size(); ++i)
    text += functor_definition(concat("Functor", i), functor_for(functors[i]).text);
  return {.text = concat(text, "namespace kiln::detail::fused {\n", definitions, "}\n"), .headers = fusion_headers()};
}

std::string KernelWriter::word(uint64_t contents) {
  kernel_.words.push_back(contents);
  return concat("w[", kernel_.words.size() - 1 - first_word_, ']');
}

std::string KernelWriter::address_word() {
  kernel_.address_words.push_back(kernel_.words.size());
  return word(0);
}

std::string KernelWriter::number_word(Scalar value, DType compute) {
  return concat("number<", type_in_source(compute), ">(", word(word_of(value, compute)), ')');
}

std::string KernelWriter::dropout_words(const Formula::Node& node) {
  std::string first = word(node.dropout.state.seed);
  word(node.dropout.state.draw);
  word(static_cast<uint32_t>(node.dropout.p * 0x1p31));
  word(word_of(node.dropout.p < 1 ? 1 / (1 - node.dropout.p) : 0, node.compute));
  word(node.array.offset);
  return first;
}

std::string KernelWriter::error_words(const Formula::Node& node) {
  const auto error = std::bit_cast<std::array<uint64_t, 3>>(node.error.value());
  std::string first = word(error[0]);
  word(error[1]);
  word(error[2]);
  return first;
}

std::string KernelWriter::rounding_zero(const Formula::Node& node) {
  if (!node.must_round || (node.dtype != DType::f32 && node.dtype != DType::f64)) return {};
  if (negative_zero_.empty()) negative_zero_ = word(word_of(-0.0, DType::f64));  // its high half is that of f32
  return concat("number<", type_in_source(node.dtype), ">(", negative_zero_,
                node.dtype == DType::f32 ? " >> 32)" : ")");
}

std::string KernelWriter::functor_name(const Op* op) { return concat("Functor", place_in(functors_, op)); }

}  // namespace kiln::detail
