#include "kiln/io.h"

#include <deque>
#include <string>

#include "bindings.h"
#include "kiln/checkpoint.h"

namespace kiln::python {
namespace {

/// Loads the checkpoint, or with metadata saves it. The caller keeps the parts alive.
void use_checkpoint(nn::Module& model, const py::dict& given, const std::string& path,
                    const std::optional<io::Metadata>& metadata) {
  std::deque<Tensor> tensors;
  std::vector<Checkpoint::Part> parts;
  for (const auto& [key, part] : given) {
    const auto name = key.cast<std::string>();
    if (const Tensor* tensor = tensor_in(part)) {
      parts.emplace_back(name, tensors.emplace_back(*tensor));
    } else if (py::isinstance<optim::Optimizer>(part)) {
      parts.emplace_back(name, part.cast<optim::Optimizer&>());
    } else if (py::isinstance<optim::Scheduler>(part)) {
      parts.emplace_back(name, part.cast<optim::Scheduler&>());
    } else if (py::isinstance<optim::GradScaler>(part)) {
      parts.emplace_back(name, part.cast<optim::GradScaler&>());
    } else {
      parts.emplace_back(name, part.cast<nn::Module&>());
    }
  }
  const ReleaseGil released;
  const Checkpoint checkpoint(model, std::move(parts));
  if (metadata) return checkpoint.save(path, {*metadata});
  checkpoint.load(path);
}

void save(const std::string& path, const StateDict& tensors, const io::Metadata& metadata) {
  io::save(path, tensors, {metadata});
}

void save_tensor(const std::string& path, const Tensor& tensor, const io::Metadata& metadata) {
  io::save_tensor(path, tensor, {metadata});
}

auto load_only_weights(nn::Module& model, const std::string& path, bool strict) {
  const SkippedWeights skipped = load_weights(model, path, {strict});
  return std::pair(skipped.missing, skipped.unexpected);
}

}  // namespace

void bind_io(py::module_& module) {
  module.def("load", io::load, WithoutGil());
  module.def("load_tensor", io::load_tensor, WithoutGil());
  module.def("load_metadata", io::load_metadata, WithoutGil());
  module.def("save", save, WithoutGil());
  module.def("save_tensor", save_tensor, WithoutGil());
  module.def("load_weights", load_only_weights, WithoutGil());
  module.def("use_checkpoint", use_checkpoint);
}

}  // namespace kiln::python
