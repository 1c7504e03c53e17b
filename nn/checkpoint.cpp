// The format is frozen, and described in docs/training.md.
#include "kiln/checkpoint.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <set>
#include <utility>

#include "kiln/detail/tensor_access.h"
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

/// Whether the file is a checkpoint; an error if it is one that this library cannot read.
bool is_checkpoint(const std::string& function, const std::string& path) {
  const io::Metadata metadata = io::load_metadata(path);
  const auto found = metadata.find(version_key);
  if (found == metadata.end()) return false;
  const std::string& text = found->second;
  int version = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), version);
  require_in(function, error == std::errc() && end == text.data() + text.size() && version >= 1,
             "the checkpoint's format, \"", text, "\", is not a version");
  require_in(function, version <= Checkpoint::format_version, "the checkpoint has format ", version,
             ", but this kiln reads only up to format ", Checkpoint::format_version, ". Use a newer kiln");
  return true;
}

/// Gives each name of a tied weight that `source` lacks the entry of one that it has.
void complete_ties(const StateDict& targets, StateDict& source) {
  for (const auto& [name, target] : targets) {
    if (source.contains(name)) continue;
    for (const auto& [other_name, other] : targets) {
      const detail::TensorImpl &a = detail::impl_of(target), &b = detail::impl_of(other);
      if (a.storage == b.storage && static_cast<const detail::Layout&>(a) == b && source.contains(other_name))
        source.emplace(name, source.at(other_name));
    }
  }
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
    const io::BatchPlace place{loader.integer(name + ".epoch", 0, INT64_MAX - 1), loader.integer(name + ".row"),
                               loader.optional(name + ".order")};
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
      loader.then([part, value = loader.number(name)] { *part = static_cast<T>(value); });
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
  for (const Part& part : parts_) std::visit(Saver{entries, reserved + part.name_}, part.variable_);

  io::SaveOptions with_version = options;
  with_version.metadata[version_key] = std::to_string(format_version);
  with_version.metadata.emplace("format", "pt");  // transformers asks for this
  io::save(path, entries, with_version);
}

void Checkpoint::load(const std::string& path) const {
  detail::forbid_in_trace("Checkpoint::load");
  const std::string function = "Checkpoint::load: " + path;
  require_in(function, is_checkpoint(function, path),
             "the file is not a kiln checkpoint. If it holds a model's weights, use load_weights");
  const StateDict source = io::load(path);
  StateLoader loader(function, source);
  loader.own_source();
  loader.load(model_->state_dict());
  for (const Part& part : parts_) {
    loader.set_prefix("");
    std::visit(Stager{loader, reserved + part.name_}, part.variable_);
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
  const bool has_other_parts = is_checkpoint(function, path);
  StateDict source = io::load(path), targets = model.state_dict();
  if (has_other_parts) std::erase_if(source, [](const auto& entry) { return entry.first.starts_with(reserved); });
  complete_ties(targets, source);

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
