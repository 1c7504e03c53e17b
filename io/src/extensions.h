#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace kiln::detail {

/// Fails if the path ends as the files of a well-known format do, unless that is one of `own`. A name that promises
/// nothing, such as "model", "model.bin" or "run.ckpt", passes.
void refuse_other_extensions(const std::string& path, std::initializer_list<std::string_view> own);

}  // namespace kiln::detail
