#include "atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <filesystem>

#include "file_errors.h"
#include "format.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/save_text.h"

namespace kiln::detail {
namespace {

namespace fs = std::filesystem;

constexpr int max_links = 40;
constexpr size_t most_pending_bytes = size_t{1} << 16;
constexpr mode_t permission_bits = 0777;

// Not fs::canonical, since the last link may point to a file that does not exist yet.
fs::path follow_links(fs::path path) {
  for (int links = 0; links < max_links; ++links) {
    std::error_code not_a_link;
    const fs::path target = fs::read_symlink(path, not_a_link);
    if (not_a_link) return path;
    path = path.parent_path() / target;
  }
  fail("its symbolic links form a loop");
}

}  // namespace

// `create` fails with EEXIST on a name that is taken, as by a process in another container with the same id.
template <class Create>
void AtomicFile::take_temporary_name(const Create& create) {
  static constinit std::atomic<uint64_t> counter = 0;
  while (temporary_name_.empty()) {
    const std::string name = concat(".kiln-", getpid(), '-', counter++, ".tmp");
    const bool created = create(name.c_str());
    require_system(created || errno == EEXIST, "create a file in its folder");
    if (created) temporary_name_ = name;
  }
}

AtomicFile::AtomicFile(const std::string& path) {
  gpu::synchronize_all();  // a bad index on any stream is thrown before what came of it is saved
  const fs::path target = follow_links(path);
  name_ = target.filename();
  require(!name_.empty(), "the path has no file name");
  const fs::path folder = target.has_parent_path() ? target.parent_path() : ".";
  folder_ = Descriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  require_system(folder_.is_open(), "open its folder");

  struct stat old {};
  const bool exists = fstatat(folder_.get(), name_.c_str(), &old, 0) == 0;
  require_system(exists || errno == ENOENT, "use this name");
  if (exists) {
    require_regular_file(old);
    // A rename would replace a write-protected file without asking.
    require_system(faccessat(folder_.get(), name_.c_str(), W_OK, AT_EACCESS) == 0, "replace the file");
  }

  const mode_t mode = exists ? old.st_mode & permission_bits : 0666;
  const bool can_name_later = access("/proc/self/fd", X_OK) == 0;
  if (can_name_later) file_ = Descriptor(openat(folder_.get(), ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
  if (!file_.is_open()) {
    take_temporary_name([&](const char* name) {
      file_ = Descriptor(openat(folder_.get(), name, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode));
      return file_.is_open();
    });
  }
  if (exists) {
    // As far as this user and file system allow. The mode so far is the old one less the umask, and so never laxer.
    [[maybe_unused]] const bool kept_group =
        fchown(file_.get(), old.st_uid, old.st_gid) == 0 || fchown(file_.get(), geteuid(), old.st_gid) == 0;
    fchmod(file_.get(), mode);
  }
}

AtomicFile::~AtomicFile() {
  if (!temporary_name_.empty()) unlinkat(folder_.get(), temporary_name_.c_str(), 0);
}

void AtomicFile::write(const void* data, size_t bytes) {
  if (pending_.size() + bytes > most_pending_bytes) return write_at(size(), data, bytes);
  pending_.append(static_cast<const char*>(data), bytes);
}

void AtomicFile::write_at(uint64_t offset, const void* data, size_t bytes) {
  file_.write_at(size_, pending_);
  file_.write_at(offset, {static_cast<const char*>(data), bytes});
  size_ = std::max<uint64_t>(size(), offset + bytes);
  pending_.clear();
}

void AtomicFile::commit() {
  file_.write_at(size_, pending_);
  require_system(fsync(file_.get()) == 0, "write");
  const std::string unnamed = "/proc/self/fd/" + std::to_string(file_.get());
  take_temporary_name(
      [&](const char* name) { return linkat(AT_FDCWD, unnamed.c_str(), folder_.get(), name, AT_SYMLINK_FOLLOW) == 0; });
  require_system(close(file_.release()) == 0, "write");  // a network file system may report a full disk only here
  require_system(renameat(folder_.get(), temporary_name_.c_str(), folder_.get(), name_.c_str()) == 0,
                 "put the new file in place");
  temporary_name_.clear();
  // Some file systems cannot sync a folder, and say so with EINVAL.
  require_system(fsync(folder_.get()) == 0 || errno == EINVAL, "sync the folder of the new file");
}

void replace_file(const std::string& path, std::string_view content) {
  AtomicFile file(path);
  file.write(content);
  file.commit();
}

void save_text(const char* function, const std::string& path, std::string_view extension, std::string_view text) {
  on_file(function, path, [&] {
    refuse_other_extensions(path, {extension, ".txt", ".log"});
    replace_file(path, text);
  });
}

}  // namespace kiln::detail
