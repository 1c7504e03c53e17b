#pragma once

#include <string>
#include <string_view>

namespace kiln::detail {

/// Replaces a file's content whole, or not at all. The path may end in `extension`, that of the text's format, but
/// not in another format's. Errors start with `function` and the path.
void save_text(const char* function, const std::string& path, std::string_view extension, std::string_view text);

}  // namespace kiln::detail
