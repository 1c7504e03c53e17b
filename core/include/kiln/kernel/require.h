#pragma once

#include <sstream>
#include <string>
#include <string_view>

#include "kiln/error.h"

namespace kiln {
namespace detail {

/// Writes the parts one after another, as a stream would.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.exceptions(std::ios::badbit);  // or a full heap would cut the text short without a word
  (out << ... << parts);
  return out.str();
}

/// "linear (in head): message", where "head" is the innermost ErrorScope.
std::string in_context(std::string_view op, std::string_view message);

/// Names the module that this thread is running, for errors. The name must outlive the scope.
class ErrorScope {
 public:
  explicit ErrorScope(const std::string& name);
  ~ErrorScope();
  ErrorScope(const ErrorScope&) = delete;
  ErrorScope& operator=(const ErrorScope&) = delete;

 private:
  const std::string* previous_;
};

/// What `require_in` throws. Called under an `if`, it spares code that runs on every call the cost of the parts.
template <class... Parts>
[[noreturn]] [[gnu::cold]] [[gnu::noinline]] void fail_in(std::string_view function, const Parts&... parts) {
  throw Error(in_context(function, concat(parts...)));
}

}  // namespace detail

/// Throws an Error made of the parts. Thrown from an op's inference or kernel, it gets the op's name in front.
template <class... Parts>
[[noreturn]] [[gnu::cold]] [[gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(detail::concat(parts...));
}

/// Fails unless `condition` holds. The parts are formatted only then.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

/// As `require`, for a function that checks its arguments before it calls an op, and so must give its own name.
template <class... Parts>
void require_in(std::string_view function, bool condition, const Parts&... parts) {
  if (!condition) detail::fail_in(function, parts...);
}

}  // namespace kiln
