// Each format is frozen, and described in docs/training.md.
#include "kiln/checkpoint.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <set>
#include <utility>

#include "divergence.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"
#include "kiln/random.h"
#include "state_loading.h"

namespace kiln {
namespace {

using detail::StateLoader;

constexpr const char* version_key = "kiln.checkpoint";
constexpr const char* reserved = "__kiln__.";  // starts every name but the model's
constexpr const char* random_name = "random";
constexpr size_t longest_prefix = 200;      // that an error suggests
constexpr int first_format_with_names = 2;  // for an optimizer's parameters

/// The file's format, or 0 if it is no checkpoint; an error if it is one that this library cannot read.
int format_of(const std::string& function, const std::string& path) {
  const io::Metadata metadata = io::load_metadata(path);
  const auto found = metadata.find(version_key);
  if (found == metadata.end()) return 0;
  const std::string& text = found->second;
  int version = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), version);
  require_in(function, error == std::errc() && end == text.data() + text.size() && version >= 1,
             "the checkpoint's format, \"", text, "\", is not a version");
  require_in(function, version <= Checkpoint::format_version, "the checkpoint has format ", version,
             ", but this kiln reads only up to format ", Checkpoint::format_version, ". Use a newer kiln");
  return version;
}

/// Gives each name of a tied weight that `source` lacks the entry of one that it has.
void complete_ties(const StateDict& targets, StateDict& source) {
  detail::TensorNames names;
  names.add("", targets);
  for (const auto& [name, target] : targets) {
    for (const std::string& other : names.of(target)) {
      if (source.contains(other)) source.emplace(name, source.at(other));
    }
  }
}

/// A training checkpoint of PyTorch's has the model under a key, and DataParallel adds "module". There may be several,
/// such as the model and its average, so the caller must choose.
void refuse_model_under_prefix(const std::string& function, const StateDict& targets, const StateDict& source,
                               const std::string& given) {
  std::map<std::string, size_t> matches;
  size_t most = 0;
  for (const auto& entry : source) {
    const std::string& name = entry.first;
    if (targets.contains(name)) return;
    for (size_t dot = name.find('.'); dot < longest_prefix; dot = name.find('.', dot + 1)) {
      if (targets.contains(name.substr(dot + 1))) most = std::max(most, ++matches[name.substr(0, dot)]);
    }
  }
  if (2 * most <= targets.size()) return;
  const char* const joint = given.empty() || given.ends_with('.') ? "" : ".";
  std::string choices;
  for (const auto& [prefix, count] : matches) {
    if (count == most) choices += detail::concat(choices.empty() ? "" : " or ", '"', given, joint, prefix, '"');
  }
  detail::fail_in(function, "the file has the model's entries only under longer names; set the option prefix to ",
                  choices);
}

/// Puts each kind of part's entries into `entries`, under `name`.
struct Saver {
  StateDict& entries;
  std::string name;

  void add(const StateDict& state) const {
    for (const auto& [key, tensor] : state) entries.emplace(name + '.' + key, tensor);
  }

  void operator()(const Tensor* tensor) const { entries.emplace(name, *tensor); }
  void operator()(io::BatchesBase* batches) const {
    const io::BatchPlace place = batches->place();
    add({{"epoch", full({}, place.epoch)}, {"row", full({}, place.row)}});
    if (place.order.defined()) add({{"order", place.order}});
    if (place.seed) add({{"seed", full({}, static_cast<int64_t>(*place.seed))}});
  }
  template <class T>
  void operator()(T* part) const {
    if constexpr (std::is_arithmetic_v<T>) {
      entries.emplace(name, full({}, *part, {std::is_integral_v<T> ? DType::i64 : DType::f64}));
    } else {
      add(part->state_dict());
    }
  }
};

/// Has each kind of part ask the loader for its entries, under `name`.
struct Stager {
  StateLoader& loader;
  std::string name;

  void operator()(const Tensor* tensor) const { loader.load(name, *tensor); }
  void operator()(nn::Module* module) const {
    loader.set_prefix(name + '.');
    loader.load(module->state_dict());
  }
  void operator()(io::BatchesBase* batches) const {
    io::BatchPlace place{loader.integer(name + ".epoch", 0, INT64_MAX - 1), loader.integer(name + ".row"),
                         loader.optional(name + ".order")};
    if (loader.has(name + ".seed")) place.seed = static_cast<uint64_t>(loader.integer(name + ".seed", INT64_MIN));
    io::BatchesBase moved = *batches;
    try {
      moved.set_place(place);
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      loader.reject(name, detail::concat('(', error.what(), ')'));
    }
    loader.then([batches, moved]() mutable { *batches = std::move(moved); });
  }
  template <class T>
  void operator()(T* part) const {
    if constexpr (std::is_integral_v<T>) {
      const int64_t value = loader.integer(name, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
      loader.then([part, value] { *part = static_cast<T>(value); });
    } else if constexpr (std::is_floating_point_v<T>) {
      const Tensor value = loader.copy(name, zeros({}, {dtype_of<T>}));
      loader.then([part, number = value.item<T>()] { *part = number; });
    } else {
      loader.set_prefix(name + '.');
      loader.add(*part);
    }
  }
};

}  // namespace

Checkpoint::Checkpoint(nn::Module& model, std::vector<Part> parts) : model_(&model), parts_(std::move(parts)) {
  std::set<std::string> names = {random_name};
  for (const Part& part : parts_) {
    require_in("Checkpoint", !part.name_.empty() && part.name_.find('.') == std::string::npos,
               "a part's name must not be empty or hold a dot, but got \"", part.name_, "\"");
    require_in("Checkpoint", names.insert(part.name_).second, "the name \"", part.name_, "\" is taken");
  }
}

/// The names under which the model's tensors, and those of the parts that are modules or tensors, are in the file.
detail::TensorNames Checkpoint::tensor_names() const {
  detail::TensorNames names;
  names.add("", model_->state_dict());
  for (const Part& part : parts_) {
    if (const auto* module = std::get_if<nn::Module*>(&part.variable_)) {
      names.add(reserved + part.name_ + '.', (*module)->state_dict());
    } else if (const auto* tensor = std::get_if<const Tensor*>(&part.variable_)) {
      require_in("Checkpoint", (*tensor)->defined(), "the tensor \"", part.name_, "\" is undefined");
      names.add(reserved + part.name_, **tensor);
    }
  }
  return names;
}

void Checkpoint::save(const std::string& path, const io::SaveOptions& options) const {
  detail::forbid_in_trace("Checkpoint::save");
  StateDict entries = model_->state_dict();
  for (const auto& entry : entries) {
    require_in("Checkpoint::save", !entry.first.starts_with(reserved), "the model has an entry \"", entry.first,
               "\", but names that start with ", reserved, " are reserved");
  }
  const RandomState random = random_state();
  Saver{entries, std::string(reserved) + random_name}.add(
      {{"seed", full({}, static_cast<int64_t>(random.seed))}, {"draw", full({}, static_cast<int64_t>(random.draw))}});

  const detail::TensorNames names = tensor_names();
  detail::DivergenceCheck divergence;
  divergence.add_module("", *model_);
  for (const Part& part : parts_) {
    const Saver saver{entries, reserved + part.name_};
    if (const auto* optimizer = std::get_if<optim::Optimizer*>(&part.variable_)) {
      const StateDict state = (*optimizer)->state_under(&names);
      saver.add(state);
      divergence.add_optimizer_state(saver.name + '.', state);
      continue;
    }
    std::visit(saver, part.variable_);
    if (const auto* module = std::get_if<nn::Module*>(&part.variable_))
      divergence.add_module(saver.name + '.', **module);
    if (const auto* tensor = std::get_if<const Tensor*>(&part.variable_);
        tensor != nullptr && (*tensor)->requires_grad())
      divergence.add_parameter(saver.name, **tensor);
  }
  divergence.require_sound("Checkpoint::save: " + path, path);

  io::SaveOptions with_version = options;
  with_version.metadata[version_key] = std::to_string(format_version);
  with_version.metadata.emplace("format", "pt");  // transformers asks for this
  io::save(path, entries, with_version);
}

void Checkpoint::load(const std::string& path) const {
  detail::forbid_in_trace("Checkpoint::load");
  const std::string function = "Checkpoint::load: " + path;
  const int format = format_of(function, path);
  require_in(function, format != 0,
             "the file is not a kiln checkpoint. If it holds a model's weights, use load_weights");
  const StateDict source = io::load(path);
  StateLoader loader(function, source);
  loader.own_source();
  const detail::TensorNames names = tensor_names();
  if (format >= first_format_with_names) loader.parameter_names = &names;
  loader.load(model_->state_dict());
  for (const bool schedulers : {false, true}) {  // those follow their optimizers
    for (const Part& part : parts_) {
      if (std::holds_alternative<optim::Scheduler*>(part.variable_) != schedulers) continue;
      loader.set_prefix("");
      std::visit(Stager{loader, reserved + part.name_}, part.variable_);
    }
  }
  loader.set_prefix(std::string(reserved).append(random_name).append("."));
  const RandomState random{static_cast<uint64_t>(loader.integer("seed", INT64_MIN)),
                           static_cast<uint64_t>(loader.integer("draw", INT64_MIN))};
  loader.then([random] { set_random_state(random); });
  loader.commit();
}

SkippedWeights load_weights(nn::Module& model, const std::string& path, const LoadWeightsOptions& options) {
  detail::forbid_in_trace("load_weights");
  const std::string function = "load_weights: " + path;
  const bool has_other_parts = format_of(function, path) != 0;
  StateDict source = io::load(path, {.prefix = options.prefix}), targets = model.state_dict();
  if (has_other_parts) std::erase_if(source, [](const auto& entry) { return entry.first.starts_with(reserved); });
  refuse_model_under_prefix(function, targets, source, options.prefix);
  complete_ties(targets, source);
  detail::drop_absent_batch_counts(targets, source);

  SkippedWeights skipped;
  if (!options.strict) {
    const auto drop_unmatched = [](StateDict& entries, const StateDict& others, std::vector<std::string>& dropped) {
      for (const auto& entry : entries) {
        if (!others.contains(entry.first)) dropped.push_back(entry.first);
      }
      for (const std::string& name : dropped) entries.erase(name);
    };
    drop_unmatched(targets, source, skipped.missing);
    drop_unmatched(source, targets, skipped.unexpected);
  }
  StateLoader loader(function, source);
  loader.own_source();
  loader.load(targets);
  loader.commit();
  return skipped;
}

}  // namespace kiln
