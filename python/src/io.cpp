#include <deque>
#include <string>
#include <tuple>

#include "options.h"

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
    } else if (py::isinstance<io::BatchesBase>(part)) {
      parts.emplace_back(name, part.cast<io::BatchesBase&>());
    } else {
      parts.emplace_back(name, part.cast<nn::Module&>());
    }
  }
  const ReleaseGil released;
  const Checkpoint checkpoint(model, std::move(parts));
  if (metadata) return checkpoint.save(path, {*metadata});
  checkpoint.load(path);
}

StateDict load(const std::string& path, const std::vector<std::string>& names, const py::dict& table,
               const std::string& prefix) {
  const io::LoadOptions options{names, options_from<io::TableOptions>("load", table), prefix};
  return without_gil([&] { return io::load(path, options); });
}

Tensor load_tensor(const std::string& path, const py::dict& table) {
  const auto options = options_from<io::TableOptions>("load_tensor", table);
  return without_gil([&] { return io::load_tensor(path, options); });
}

using ColumnFields = std::tuple<std::string, int64_t, Tensor, std::vector<std::string>>;

std::vector<ColumnFields> load_table(const std::string& path, const py::dict& given) {
  const auto options = options_from<io::TableOptions>("load_table", given);
  io::Table table = without_gil([&] { return io::load_table(path, options); });
  std::vector<ColumnFields> columns;
  columns.reserve(table.columns.size());
  for (io::Column& column : table.columns)
    columns.emplace_back(column.name, column.number, column.values, std::move(column.classes));
  return columns;
}

io::Table table_of(const std::vector<ColumnFields>& columns) {
  io::Table table;
  for (const auto& [name, number, values, classes] : columns) table.columns.push_back({name, number, values, classes});
  return table;
}

Tensor table_to_tensor(const std::vector<ColumnFields>& columns) { return table_of(columns).to_tensor(); }

void save_table(const std::string& path, const std::vector<ColumnFields>& columns) {
  io::save_table(path, table_of(columns));
}

// As JPEG if there is a quality, else as PNG.
py::bytes encode_image(const Tensor& image, std::optional<int64_t> quality) {
  return without_gil([&] { return quality ? io::encode_jpeg(image, {*quality}) : io::encode_png(image); });
}

auto load_only_weights(nn::Module& model, const std::string& path, bool strict, const std::string& prefix) {
  const SkippedWeights skipped = load_weights(model, path, {strict, prefix});
  return std::pair(skipped.missing, skipped.unexpected);
}

}  // namespace

void bind_io(py::module_& module) {
  module.def("load", load);
  module.def("load_tensor", load_tensor);
  module.def("load_table", load_table);
  module.def("table_to_tensor", table_to_tensor, WithoutGil());
  module.def("save_table", save_table, WithoutGil());
  module.def("encode_image", encode_image);
  module.def("load_weights", load_only_weights, WithoutGil());
  module.def("use_checkpoint", use_checkpoint);
}

}  // namespace kiln::python
