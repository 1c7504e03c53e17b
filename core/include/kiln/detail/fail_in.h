#pragma once

#include <string_view>

#include "kiln/kernel/require.h"

namespace kiln::detail {

/// What `require_in` throws, for code that runs on every call: neither the parts nor the message cost it anything.
template <class... Parts>
[[noreturn]] [[gnu::cold]] [[gnu::noinline]] void fail_in(std::string_view function, const Parts&... parts) {
  throw Error(in_context(function, concat(parts...)));
}

}  // namespace kiln::detail
