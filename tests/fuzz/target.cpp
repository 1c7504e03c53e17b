#include "target.h"

#include <unistd.h>

#include <stdexcept>

#include "io/src/text.h"
#include "nn/training_run.h"

namespace kiln::test::fuzz {

Texts Target::words() const { return split(dictionary, ' '); }

const Folder& scratch() {
  static const Folder folder(access("/dev/shm", W_OK) == 0 ? "/dev/shm/" : ::testing::TempDir());
  return folder;
}

Texts split(std::string_view text, char separator) {
  Texts parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

void check(bool holds, const std::string& property) {
  if (!holds) throw std::logic_error("this does not hold: " + property);
}

void check_same(const StateDict& actual, const StateDict& wanted) {
  const ::testing::AssertionResult result = are_same(actual, wanted);
  check(result, std::string("the arrays are the same: ") + result.message());
}

bool accepts(const std::string& path, const std::function<void()>& load) {
  try {
    load();
    return true;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    const std::string message = error.what();
    check(message.find(path) != std::string::npos && detail::is_utf8(message),
          "the error names the file, in UTF-8: " + message);
    return false;
  }
}

}  // namespace kiln::test::fuzz
