#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

/// Python's pickles, read as plain data. A pickle is a program for a stack machine, which may name any function and
/// call it. Here a name stays a name, and a call is only written down with its arguments.
namespace kiln::detail::pickle {

enum class Kind {
  none,
  boolean,
  integer,
  real,
  text,
  bytes,  ///< Also a whole number past i64. The content is not kept.
  tuple,
  list,  ///< Also a set.
  dict,
  global,      ///< A class or function, such as "collections.OrderedDict", which is its `text`.
  call,        ///< What `callee` would make of `arguments`.
  persistent,  ///< Something that is stored outside the pickle, which `arguments` describe.
};

/// Values may be shared, and may hold themselves.
struct Value {
  Kind kind;
  int64_t integer = 0;
  double real = 0;
  std::string text = {};
  std::vector<Value*> items = {};  ///< A dict has a key, then its value, and so on. A call may be given items too.
  const Value *callee = nullptr, *arguments = nullptr;
  const Value* state = nullptr;  ///< What was to be set on a call's result.
};

/// Reads pickles of protocols 2 to 5 that follow one another, and owns their values. The limits are for all together.
class Reader {
 public:
  static constexpr size_t max_bytes = 100'000'000, max_instructions = 4'000'000;
  /// Reads up to so many bytes, and gives how many; 0 at the end.
  using Source = std::function<size_t(void* to, size_t bytes)>;

  explicit Reader(Source source) : source_(std::move(source)) {}

  const Value& next();
  /// Where the last pickle ended. The source may have been read further.
  size_t position() const { return position_; }
  /// All that were named, in their order.
  const std::vector<const Value*>& globals() const { return globals_; }
  const std::vector<const Value*>& persistents() const { return persistents_; }

 private:
  class Machine;

  std::string_view take(uint64_t bytes);

  Source source_;
  std::string buffer_;
  size_t position_ = 0, instructions_ = 0;
  std::deque<Value> values_;
  std::vector<const Value*> globals_, persistents_;
};

}  // namespace kiln::detail::pickle
