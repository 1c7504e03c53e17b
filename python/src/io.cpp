#include "kiln/io.h"

#include <deque>
#include <string>
#include <tuple>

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

StateDict load(const std::string& path, const std::vector<std::string>& names, const io::TableOptions& table,
               const std::string& prefix) {
  return io::load(path, {names, table, prefix});
}

using ColumnFields = std::tuple<std::string, int64_t, Tensor, std::vector<std::string>>;

std::vector<ColumnFields> load_table(const std::string& path, const io::TableOptions& options) {
  io::Table table = io::load_table(path, options);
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

void save(const std::string& path, const StateDict& tensors, const io::Metadata& metadata) {
  io::save(path, tensors, {metadata});
}

void save_tensor(const std::string& path, const Tensor& tensor, const io::Metadata& metadata) {
  io::save_tensor(path, tensor, {metadata});
}

auto load_only_weights(nn::Module& model, const std::string& path, bool strict, const std::string& prefix) {
  const SkippedWeights skipped = load_weights(model, path, {strict, prefix});
  return std::pair(skipped.missing, skipped.unexpected);
}

}  // namespace

void bind_io(py::module_& module) {
  py::class_<io::TableOptions>(module, "TableOptions")
      .def(py::init())
      .def_readwrite("separator", &io::TableOptions::separator)
      .def_readwrite("decimal", &io::TableOptions::decimal)
      .def_readwrite("skip_lines", &io::TableOptions::skip_lines)
      .def_readwrite("max_rows", &io::TableOptions::max_rows)
      .def_readwrite("header", &io::TableOptions::header)
      .def_readwrite("index_column", &io::TableOptions::index_column)
      .def_readwrite("missing", &io::TableOptions::missing)
      .def_readwrite("text_columns", &io::TableOptions::text_columns)
      .def_readwrite("skip_columns", &io::TableOptions::skip_columns)
      .def_readwrite("encoding", &io::TableOptions::encoding)
      .def_readwrite("comments", &io::TableOptions::comments)
      .def_readwrite("empty_rows", &io::TableOptions::empty_rows);
  module.def("load", load, WithoutGil());
  module.def("load_table", load_table, WithoutGil());
  module.def("table_to_tensor", table_to_tensor, WithoutGil());
  module.def("save_table", save_table, WithoutGil());
  module.def("load_tensor", io::load_tensor, WithoutGil());
  module.def("load_metadata", io::load_metadata, WithoutGil());
  module.def("save", save, WithoutGil());
  module.def("save_tensor", save_tensor, WithoutGil());
  module.def("load_weights", load_only_weights, WithoutGil());
  module.def("use_checkpoint", use_checkpoint);
}

}  // namespace kiln::python
