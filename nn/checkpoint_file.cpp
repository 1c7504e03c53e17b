// The format is frozen, and described in docs/training.md.
#include "checkpoint_file.h"

#include <algorithm>
#include <filesystem>
#include <sstream>
#include <string_view>

#include "kiln/kernel/require.h"
#include "tensor_text.h"

namespace kiln::detail {
namespace {

namespace fs = std::filesystem;

// A safetensors header may have 100 MB, and readers parse all of it, far more slowly than they read tensors.
constexpr size_t largest_inline_state = size_t{16} << 20;
constexpr const char* state_file_key = "kiln.state_file";

Tensor on_host(const Tensor& tensor) { return tensor.detach().contiguous().to(Device::cpu()); }

/// The file that `path` leads to, which need not exist yet.
fs::path target_of(fs::path path) {
  std::error_code not_a_link;
  for (int links = 0; links < 40 && fs::is_symlink(path, not_a_link); ++links) {
    path = path.parent_path() / fs::read_symlink(path, not_a_link);
  }
  return path;
}

/// A name for the state's content: equal runs write equal files, and another state never replaces one in use.
std::string digest(const StateDict& state) {
  std::string parts;
  for (const auto& [name, tensor] : state) {
    const Tensor values = on_host(tensor);
    const std::string_view bytes(static_cast<const char*>(values.raw_data()), values.nbytes());
    parts += concat(name, values.dtype(), values.shape(), std::hash<std::string_view>()(bytes), '\n');
  }
  return concat(std::hex, std::hash<std::string>()(parts));
}

std::string state_file_stem(const fs::path& target) { return target.filename().string() + ".state-"; }

/// The name of the state file that belongs to the checkpoint at `target`, or "". A copy's is the original's to delete.
std::string own_state_file(const fs::path& target) {
  const std::string stem = state_file_stem(target);
  const auto is_own = [&](const fs::path& file) { return file.filename().string().starts_with(stem); };
  try {
    // The listing saves parsing a header that holds the state itself.
    const fs::directory_iterator folder(target.has_parent_path() ? target.parent_path() : ".");
    if (std::none_of(begin(folder), end(folder), is_own)) return "";
    const fs::path named = io::load_metadata(target)[state_file_key];
    return is_own(named) ? named.filename() : "";
  } catch (const std::exception&) {
    return "";  // nothing readable is there, and if the path is at fault, the save will say so
  }
}

void remove_beside(const fs::path& target, const std::string& name) {
  std::error_code ignored;  // a file left over does no harm
  if (!name.empty()) fs::remove(target.parent_path() / name, ignored);
}

void write_state_file(const fs::path& target, const std::string& name, const StateDict& state) {
  const fs::path file = target.parent_path() / name;
  io::save(file, state);
  std::error_code error;
  const fs::file_status checkpoint = fs::status(target, error);
  if (fs::is_regular_file(checkpoint)) fs::permissions(file, checkpoint.permissions() | fs::perms::owner_write, error);
}

}  // namespace

void write_checkpoint(const std::string& path, const StateDict& entries, io::Metadata metadata) {
  // The caller's may have been read from another checkpoint.
  std::erase_if(metadata, [](const auto& item) { return item.first.starts_with(state_prefix); });
  metadata.erase(state_file_key);
  StateDict weights, state;
  size_t state_bytes = 0;
  for (const auto& [name, tensor] : entries) {
    require_in("Checkpoint::save", tensor.defined(), "tensor \"", name, "\" is undefined");
    const bool is_state = name.starts_with(state_prefix);
    (is_state ? state : weights).emplace(name, tensor);
    if (is_state) state_bytes += tensor.nbytes();
  }

  const fs::path target = target_of(path);
  const std::string previous = own_state_file(target);
  std::string next;
  if (state_bytes <= largest_inline_state) {
    for (const auto& [name, tensor] : state) metadata[name] = tensor_to_text(on_host(tensor));
  } else {
    next = metadata[state_file_key] = state_file_stem(target) + digest(state);
    write_state_file(target, next, state);
  }
  try {
    io::save(path, weights, {.metadata = std::move(metadata)});  // the one step from the old checkpoint to the new
  } catch (...) {
    if (next != previous && own_state_file(target) != next) remove_beside(target, next);
    throw;
  }
  if (previous != next) remove_beside(target, previous);
}

StateDict read_checkpoint(const std::string& path, const std::function<void(const io::Metadata&)>& check) {
  const std::string function = "Checkpoint::load: " + path;
  std::error_code error;
  const fs::file_time_type written = fs::last_write_time(path, error);
  const io::Metadata metadata = io::load_metadata(path);
  if (check) check(metadata);
  StateDict entries = io::load(path);
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(state_prefix)) {
      entries[key] = tensor_from_text(value);
      require_in(function, entries[key].defined(), "the metadata \"", key, "\" is not the text of a tensor");
    } else if (key == state_file_key) {
      require_in(function, value.find('/') == std::string::npos, "its state file, ", value, ", is in another folder");
      const fs::path file = target_of(path).parent_path() / value;
      require_in(function, fs::is_regular_file(file, error), "its training state is in ", file.string(),
                 ", which is missing. Keep the two files together. load_weights needs only this one");
      entries.merge(io::load(file));
    }
  }
  require_in(function, fs::last_write_time(path, error) == written,
             "another save replaced the file while it was read. Load it again");
  return entries;
}

}  // namespace kiln::detail
