#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "kiln/tensor.h"

/// An ONNX model as plain data, and its file. Values refer to each other by their names.
namespace kiln::detail {

/// The version of ONNX's standard ops that the nodes use.
inline constexpr int64_t onnx_opset = 18;

using OnnxAttributes = std::map<std::string, std::variant<int64_t, double, std::string, Shape, DType>>;

struct OnnxNode {
  std::string type;
  std::vector<std::string> inputs, outputs;  ///< An empty name leaves an input out. The first output names the node.
  OnnxAttributes attributes = {};
};

/// An input or an output of the model. Each size is a number or a name.
struct OnnxPort {
  std::string name;
  DType dtype;
  std::vector<std::variant<int64_t, std::string>> sizes = {};
};

struct OnnxModel {
  std::vector<OnnxPort> inputs, outputs;
  std::vector<std::pair<std::string, Tensor>> constants;  ///< On the CPU, and contiguous.
  std::vector<OnnxNode> nodes;                            ///< Each after those that it reads.
};

/// Whether the build has ONNX's definitions.
bool can_save_onnx();

/// Fails as `save_onnx` would for the build or the file's name, before there is a model.
void check_onnx_path(const std::string& path);

/// Replaces the file whole, or not at all. If the model has more than `most_bytes`, which protobuf cannot read, its
/// large constants go to a second file, whose name ends in ".data".
void save_onnx(const std::string& path, const OnnxModel& model, size_t most_bytes = INT32_MAX);

}  // namespace kiln::detail
