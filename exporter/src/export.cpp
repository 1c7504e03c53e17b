// `export_onnx`: reads the options, and takes a model through the stages. tracer.h makes a graph of one call by the
// rules of rules.h, survey.h compares those of many sizes, and assemble.cpp makes one ONNX model of them.
#include <algorithm>
#include <set>

#include "kiln/detail/counted.h"
#include "kiln/detail/module_slots.h"
#include "model.h"

namespace kiln {
namespace exporter {
namespace {

template <class... Parts>
void require_of_export(bool condition, const Parts&... parts) {
  require(condition, "export_onnx: ", parts...);
}

/// Keeps a module in eval mode, and puts back what its calls replace.
class BorrowedModule {
 public:
  explicit BorrowedModule(const nn::Module& module) {
    detail::ModuleSlots::collect_modes(module, modes_);
    detail::ModuleSlots::collect(module, slots_);
    for (const bool* mode : modes_) old_modes_.push_back(*mode);
    for (const Tensor* slot : slots_) old_tensors_.push_back(*slot);
    weights = module.named_parameters();
    std::ranges::copy(module.named_buffers(), std::back_inserter(weights));
    for (bool* mode : modes_) *mode = false;
  }
  ~BorrowedModule() {
    restore_tensors();
    for (size_t i = 0; i < modes_.size(); ++i) *modes_[i] = old_modes_[i];
  }
  BorrowedModule(const BorrowedModule&) = delete;
  BorrowedModule& operator=(const BorrowedModule&) = delete;

  TensorList call(const detail::PlanCache::Function& function, const TensorList& inputs) {
    restore_tensors();
    TensorList results = function(inputs);
    for (const auto& [name, tensor] : weights) {
      const auto holds_it = [&old = tensor](const Tensor* slot) { return slot->is_same(old); };
      if (std::ranges::none_of(slots_, holds_it)) detail::note_replaced(name, tensor);
    }
    return results;
  }

  std::vector<nn::NamedTensor> weights;

 private:
  void restore_tensors() {
    for (size_t i = 0; i < slots_.size(); ++i) {
      if (!slots_[i]->is_same(old_tensors_[i])) *slots_[i] = old_tensors_[i];
    }
  }

  std::vector<bool*> modes_;
  std::vector<bool> old_modes_;
  std::vector<Tensor*> slots_;
  TensorList old_tensors_;
};

std::vector<std::string> names_of_ports(const char* kind, std::vector<std::string> given, size_t count) {
  require_of_export(given.size() <= count, kind, "_names has ", given.size(), " names, but the model has ",
                    detail::counted(count, kind));
  while (given.size() < count) given.push_back(count == 1 ? kind : detail::concat(kind, '_', given.size()));
  return given;
}

int dim_of_port(const std::string& port, const Shape& shape, int64_t dim) {
  require_of_export(dim >= -shape.rank() && dim < shape.rank(), "dynamic_axes has dimension ", dim, " of \"", port,
                    "\", which is ", shape);
  return static_cast<int>(dim < 0 ? dim + shape.rank() : dim);
}

/// For each input, the names of its dimensions.
std::vector<std::map<int, std::string>> names_of_sizes(const TensorList& inputs, const std::vector<std::string>& ports,
                                                       const OnnxOptions& options) {
  std::vector<std::map<int, std::string>> names(inputs.size());
  std::optional<int64_t> batch;
  const auto is_batch = [](const auto& entry) { return entry.second == "batch"; };
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto given = options.dynamic_axes.find(ports[i]);
    if (given == options.dynamic_axes.end()) continue;
    for (const auto& [dim, name] : given->second) names[i][dim_of_port(ports[i], inputs[i].shape(), dim)] = name;
  }
  // If the first input has a name of its own there, as in PyTorch's {0: "batch_size"}, the others share it.
  std::string batch_name = "batch";
  for (size_t i = 0; options.dynamic_batch && i < inputs.size(); ++i) {
    if (inputs[i].rank() == 0) continue;
    const auto named = std::ranges::find_if(names[i], is_batch);
    const int dim = named != names[i].end() ? named->first : 0;
    if (!batch) {
      const std::string& name = names[i].try_emplace(dim, batch_name).first->second;
      if (name.empty()) continue;
      batch_name = name;
      batch = inputs[i].size(dim);
    } else if (inputs[i].size(dim) == *batch) {
      names[i].try_emplace(dim, batch_name);
    }
  }
  return names;
}

std::vector<Dimension> dimensions_of(const TensorList& inputs, const std::vector<std::string>& ports,
                                     const OnnxOptions& options) {
  std::vector<Dimension> dimensions;
  const std::vector<std::map<int, std::string>> names = names_of_sizes(inputs, ports, options);
  for (int i = 0; i < std::ssize(inputs); ++i) {
    for (const auto& [dim, name] : names[i]) {
      if (name.empty()) continue;
      const int64_t size = inputs[i].size(dim);
      auto found = std::ranges::find(dimensions, name, &Dimension::name);
      if (found == dimensions.end()) found = dimensions.insert(found, {name, size, {}, std::min<int64_t>(size, 1)});
      require_of_export(found->example == size, '"', name, "\" is ", found->example, " in one place, but ", size,
                        " in dimension ", dim, " of \"", ports[i], '"');
      found->places.emplace_back(i, dim);
    }
  }
  return dimensions;
}

void name_outputs(const Graph& graph, const OnnxOptions& options, PortNames& names) {
  require_of_export(!graph.outputs.empty(), "the model returns no tensor");
  names.outputs = names_of_ports("output", options.output_names, graph.outputs.size());
  std::set<std::string> taken;
  std::string listed;
  for (const std::vector<std::string>* ports : {&names.inputs, &names.outputs}) {
    for (const std::string& name : *ports) {
      require_of_export(!name.empty() && name.find('\0') == std::string::npos, "a name is empty, or holds a zero byte");
      require_of_export(taken.insert(name).second, "two inputs or outputs are named \"", name, '"');
      listed += detail::concat(listed.empty() ? "\"" : ", \"", name, '"');
    }
  }
  for (const auto& [port, dims] : options.dynamic_axes) {
    require_of_export(taken.contains(port), "dynamic_axes has \"", port, "\", but the inputs and outputs are ", listed);
    const size_t i = std::ranges::find(names.outputs, port) - names.outputs.begin();
    if (i == names.outputs.size()) continue;
    for (const auto& [dim, name] : dims) {
      if (!name.empty()) names.output_sizes[{i, dim_of_port(port, graph.nodes[graph.outputs[i]].shape, dim)}] = name;
    }
  }
}

}  // namespace

detail::OnnxModel make_model(const detail::PlanCache::Function& function, const TensorList& inputs,
                             const OnnxOptions& options) {
  for (size_t i = 0; i < inputs.size(); ++i) require_of_export(inputs[i].defined(), "input ", i, " is undefined");
  const nn::Module none;
  BorrowedModule module(options.module != nullptr ? *options.module : none);
  const Subject subject{[&](const TensorList& given) { return module.call(function, given); }, inputs, module.weights};
  PortNames names{names_of_ports("input", options.input_names, inputs.size()), {}};
  Survey survey(subject, dimensions_of(inputs, names.inputs, options), options.ranges);
  name_outputs(survey.graph(), options, names);
  survey.vary_sizes();
  return assemble(survey, names);
}

}  // namespace exporter

bool has_onnx() { return detail::can_save_onnx(); }

void detail::fail_input_count(size_t count) {
  fail("export_onnx: the model cannot be called with ", counted(count, "tensor"));
}

void detail::note_replaced(const std::string& name, const Tensor& old) {
  if (is_exporting()) exporter::GraphTracer::current().note_replaced(name, old);
}

void detail::export_onnx(const PlanCache::Function& function, const TensorList& inputs, const std::string& path,
                         const OnnxOptions& options) {
  check_onnx_path(path);
  save_onnx(path, exporter::make_model(function, inputs, options));
}

}  // namespace kiln
