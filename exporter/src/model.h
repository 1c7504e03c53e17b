#pragma once

#include "kiln/detail/onnx_file.h"
#include "survey.h"

namespace kiln::exporter {

/// The ONNX model of a function, as `export_onnx` saves it.
detail::OnnxModel make_model(const detail::PlanCache::Function& function, const TensorList& inputs,
                             const OnnxOptions& options);

/// What the model's inputs and outputs are called, and those of the outputs' dimensions that the caller has named.
struct PortNames {
  std::vector<std::string> inputs, outputs;
  std::map<std::pair<size_t, int>, std::string> output_sizes = {};
};

/// Lists the nodes that the outputs need, and has the model compute each number that follows a size.
detail::OnnxModel assemble(const Survey& survey, const PortNames& names);

}  // namespace kiln::exporter
