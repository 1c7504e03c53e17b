#include "kiln/detail/save_text.h"

#include "atomic_file.h"
#include "extensions.h"
#include "file_errors.h"

namespace kiln::detail {

void save_text(const char* function, const std::string& path, std::string_view extension, std::string_view text) {
  on_file(function, path, [&] {
    refuse_other_extensions(path, {extension, ".txt", ".log"});
    AtomicFile file(path);
    file.write(text.data(), text.size());
    file.commit();
  });
}

}  // namespace kiln::detail
