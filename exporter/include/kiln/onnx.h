#pragma once

#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "kiln/compile.h"
#include "kiln/nn/module.h"

namespace kiln {

/// Options of `export_onnx`.
struct OnnxOptions {
  std::vector<std::string> input_names = {};   ///< By default "input", or "input_0", "input_1" and so on.
  std::vector<std::string> output_names = {};  ///< By default "output", or "output_0", "output_1" and so on.
  /// More dimensions whose size may vary: an input's name, then a dimension and a name for its size, as in
  /// `{{"input", {{1, "length"}}}}`. Dimensions of one name have one size. An empty name keeps a dimension fixed.
  std::map<std::string, std::map<int64_t, std::string>> dynamic_axes = {};
  /// Whether the first dimension of the first input is named "batch" and may vary, with that of each other input that
  /// has the same size. What `dynamic_axes` says comes first.
  bool dynamic_batch = true;
  /// The least and the greatest size of a name, for a model that does other work outside them.
  std::map<std::string, std::pair<int64_t, int64_t>> ranges = {};
  /// For a function: the module that it calls, which then names the weights, and is in eval mode meanwhile.
  const nn::Module* module = nullptr;
};

/// Whether this build of kiln can export, which needs ONNX's definitions and protobuf-c when it is built.
bool has_onnx();

namespace detail {

void export_onnx(const PlanCache::Function& function, const TensorList& inputs, const std::string& path,
                 const OnnxOptions& options);

/// For a function that is being exported, and has put another tensor in this one's place: an error if it has read it.
void note_replaced(const std::string& name, const Tensor& old);

[[noreturn]] void fail_input_count(size_t count);

/// As `find_tensors`, and also in a struct of two or three members, such as a layer's result.
template <class T>
void find_results(const T& result, TensorList& found) {
  if constexpr (TupleLike<T>) {
    std::apply([&](const auto&... parts) { (find_results(parts, found), ...); }, result);
  } else if constexpr (!std::is_aggregate_v<T>) {
    find_tensors(result, found);
  } else if constexpr (requires { T{{}, {}, {}}; }) {
    const auto& [first, second, third] = result;
    find_results(std::tie(first, second, third), found);
  } else {
    const auto& [first, second] = result;
    find_results(std::tie(first, second), found);
  }
}

/// Calls the model with each input as an argument of its own, or else with their list. `I` counts the arguments to
/// try, and `TakesTensors` says whether the model takes some smaller number of them.
template <bool TakesTensors, class Model, size_t... I>
void call_with_inputs(Model& model, const TensorList& inputs, TensorList& results,
                      std::index_sequence<I...> /*unused*/) {
  constexpr bool fits = std::is_invocable_v<Model&, decltype(inputs[I])...>;
  if constexpr (fits) {
    if (inputs.size() == sizeof...(I)) return find_results(model(inputs[I]...), results);
  }
  if constexpr (sizeof...(I) < 8) {
    call_with_inputs<TakesTensors || fits>(model, inputs, results, std::make_index_sequence<sizeof...(I) + 1>());
  } else if constexpr (TakesTensors || fits) {
    fail_input_count(inputs.size());
  } else {
    find_results(model(inputs), results);
  }
}

}  // namespace detail

/// Writes a module or a function as an ONNX model, which other programs can run. It takes up to eight tensors, or a
/// `TensorList`, and returns a tensor, several, or a layer's result. Of the example `inputs`, only shapes, dtypes and
/// devices count. It is traced several times, at other sizes too, and no op runs. A module is traced in eval mode, and
/// left as it was. An op that ONNX cannot express, or work that cannot follow a dynamic size, is an error that names
/// it. `path` holds either its old content or all of the new.
template <class Model>
void export_onnx(Model&& model, const TensorList& inputs, const std::string& path, const OnnxOptions& options = {}) {
  const nn::Module* module = options.module;
  if constexpr (std::is_base_of_v<nn::Module, std::remove_cvref_t<Model>>) module = &model;
  OnnxOptions with_module = options;
  with_module.module = module;
  const auto function = [&](const TensorList& given) {
    TensorList results;
    detail::call_with_inputs<false>(model, given, results, std::index_sequence<>());
    return results;
  };
  detail::export_onnx(function, inputs, path, with_module);
}

/// The same for one input.
template <class Model>
void export_onnx(Model&& model, const Tensor& input, const std::string& path, const OnnxOptions& options = {}) {
  export_onnx(model, TensorList{input}, path, options);
}

}  // namespace kiln
