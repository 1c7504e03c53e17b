#pragma once

#include <string_view>

namespace kiln::detail {

struct Utf8Length {
  size_t bytes = 0, characters = 0;
};

/// The length of the longest start of `text` that is valid UTF-8.
Utf8Length valid_utf8(std::string_view text);

}  // namespace kiln::detail
