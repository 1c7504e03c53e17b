#pragma once

#include <functional>
#include <string>

#include "kiln/io.h"

/// How a checkpoint's entries lie on the disk. The file's tensors are the model's alone, so that PyTorch loads it
/// strictly. The rest, the training state, is text in its metadata or, if that would be large, a file beside it.
namespace kiln::detail {

/// Starts the name of every entry but the model's.
inline constexpr const char* state_prefix = "__kiln__.";

/// Whatever happens meanwhile, `read_checkpoint` gives the old entries or the new ones.
void write_checkpoint(const std::string& path, const StateDict& entries, io::Metadata metadata);

/// `check` sees the metadata first, and may throw.
StateDict read_checkpoint(const std::string& path, const std::function<void(const io::Metadata&)>& check = {});

}  // namespace kiln::detail
