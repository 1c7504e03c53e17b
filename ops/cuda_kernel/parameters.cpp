#include "cuda_kernel/parameters.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

using ParameterKind = KernelParameter::Kind;

struct NumberType {
  std::string_view name;
  std::string_view in_vectors;  // what the names of its vectors start with, as float4 does
  size_t size;
  ParameterKind kind;
  std::optional<DType> dtype;
};

constexpr NumberType number_types[] = {
    {"double", "double", 8, ParameterKind::floating, DType::f64},
    {"float", "float", 4, ParameterKind::floating, DType::f32},
    {"__half", "__half", 2, ParameterKind::floating, DType::f16},
    {"kiln::Half", "", 2, ParameterKind::floating, DType::f16},
    {"__nv_bfloat16", "__nv_bfloat16", 2, ParameterKind::floating, DType::bf16},
    {"kiln::BFloat16", "", 2, ParameterKind::floating, DType::bf16},
    {"long", "long", 8, ParameterKind::signed_integer, DType::i64},
    {"long long", "longlong", 8, ParameterKind::signed_integer, DType::i64},
    {"unsigned long", "ulong", 8, ParameterKind::unsigned_integer, DType::i64},
    {"unsigned long long", "ulonglong", 8, ParameterKind::unsigned_integer, DType::i64},
    {"int", "int", 4, ParameterKind::signed_integer, DType::i32},
    {"unsigned int", "uint", 4, ParameterKind::unsigned_integer, DType::i32},
    {"short", "short", 2, ParameterKind::signed_integer, {}},
    {"unsigned short", "ushort", 2, ParameterKind::unsigned_integer, {}},
    {"char", "char", 1, ParameterKind::signed_integer, DType::u8},
    {"signed char", "", 1, ParameterKind::signed_integer, DType::u8},
    {"unsigned char", "uchar", 1, ParameterKind::unsigned_integer, DType::u8},
    {"bool", "", 1, ParameterKind::boolean, DType::boolean},
};

/// `type` is as the demangler spells it, such as "float const*".
KernelParameter parameter_of(size_t index, std::string_view type) {
  const auto drop = [&](std::string_view suffix) {
    const bool has_it = type.ends_with(suffix);
    type.remove_suffix(has_it ? suffix.size() : 0);
    return has_it;
  };
  drop(" restrict");
  const bool is_pointer = drop("*");
  drop(" volatile");
  const bool is_const = drop(" const");
  KernelParameter parameter{concat(is_const ? "const " : "", type, is_pointer ? "*" : ""), is_pointer,
                            is_pointer && !is_const};
  const auto width = static_cast<size_t>(type.back() - '0');
  for (const NumberType& number : number_types) {
    const bool is_vector =
        is_pointer && width >= 1 && width <= 4 && type.substr(0, type.size() - 1) == number.in_vectors;
    if (type != number.name && !is_vector) continue;
    parameter.dtype = number.dtype;
    parameter.size = number.size;
    parameter.alignment = is_vector && width != 3 ? std::min<size_t>(width * number.size, 16) : number.size;
    parameter.kind = number.kind;
    return parameter;
  }
  require(is_pointer && type.find('*') == std::string_view::npos, "parameter ", index, " is `", parameter.spelling,
          "`, but each must be a number, a bool, or a pointer to a tensor's elements");
  return parameter;
}

}  // namespace

std::vector<KernelParameter> parameters_in(const std::string& symbol) {
  const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr),
                                                    std::free);
  require(name != nullptr, "cannot read the types of its parameters in ", symbol);
  std::string_view rest = name.get();  // such as "void kiln_signature<void (*)(float const*, int)>()"
  rest.remove_prefix(rest.find(")(") + 2);
  std::vector<KernelParameter> parameters;
  for (size_t start = 0, end = 0, depth = 1; depth > 0; ++end) {
    const char letter = rest.at(end);
    if (letter == '(' || letter == '<') ++depth;
    if (letter == ')' || letter == '>') --depth;
    if (end == start || (depth > 0 && (depth > 1 || letter != ','))) continue;
    parameters.push_back(parameter_of(parameters.size(), rest.substr(start, end - start)));
    start = end + 2;
  }
  return parameters;
}

void KernelParameter::check(size_t index, const Operand& argument) const {
  const auto refuse = [&](const auto&... parts) { fail("parameter ", index, " is `", spelling, "`, ", parts...); };
  if (is_pointer != argument.is_tensor())
    refuse(is_pointer ? "which takes a tensor, but got a number" : "which takes a number, but got a tensor or none");
  if (is_pointer) {
    const Tensor& tensor = argument.tensor();
    if (!tensor.defined()) return;
    const bool is_mask = dtype == DType::u8 && tensor.dtype() == DType::boolean;
    if (dtype ? *dtype != tensor.dtype() && !is_mask : size > 1 && size != size_of(tensor.dtype()))
      refuse("but its tensor is ", tensor.dtype(), ' ', tensor.shape());
    return;
  }
  if (kind == Kind::floating) return;
  const Scalar number = argument.number();
  if (number.dtype() == DType::f64) refuse("but got the floating number ", number.as<double>());
  const size_t bits = kind == Kind::boolean ? 1 : 8 * size - (kind == Kind::signed_integer ? 1 : 0);
  const int64_t highest = bits >= 63 ? INT64_MAX : (int64_t{1} << bits) - 1;
  const auto value = number.as<int64_t>();
  if (value > highest || value < (kind == Kind::signed_integer ? -highest - 1 : 0)) refuse("which cannot hold ", value);
}

void KernelParameter::store(Scalar number, std::byte* to) const {
  const auto store_as = [&]<class T>() {
    const T value = number.as<T>();
    std::memcpy(to, &value, size);  // of an integer, the low bytes
  };
  kind == Kind::floating ? with_floating(*dtype, store_as) : store_as.operator()<int64_t>();
}

}  // namespace kiln::detail
