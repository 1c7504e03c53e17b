// However a save fails, the old file stays whole, nothing else is left, and the error names the file and the cause.
#include <kiln/detail/save_text.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <array>

#include "files.h"

namespace kiln::test {
namespace {

// Two arrays, so that a failure can come between them, and one of them longer than a write's buffer.
void save_arrays(const std::string& path) { io::save(path, {{"a", ones({20000})}, {"b", ones({3})}}); }
void save_array(const std::string& path) { io::save_tensor(path, ones({20000})); }
void save_text(const std::string& path) { detail::save_text("save_trace", path, ".json", std::string(80000, 'x')); }
void save_checkpoint(const std::string& path) {
  nn::Linear model(20, 10);
  Checkpoint(model).save(path);
}

struct Writer {
  const char* file;
  void (*save)(const std::string& path);
};

constexpr std::array<Writer, 5> writers{{{"a.safetensors", save_arrays},
                                         {"a.npz", save_arrays},
                                         {"a.npy", save_array},
                                         {"trace.json", save_text},
                                         {"checkpoint", save_checkpoint}}};

// From here on, this thread's every such system call fails with `error`.
bool make_fail(uint32_t call, uint32_t error) {
  std::array<sock_filter, 4> steps{{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                    {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, call},
                                    {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | error},
                                    {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW}}};
  const sock_fprog filter{steps.size(), steps.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

TEST(FullDisk, AtAnyOffsetLosesNothing) {
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  for (const Writer& writer : writers) {
    const Folder folder;
    const std::string path = folder / writer.file;
    writer.save(path);
    const rlim_t size = std::filesystem::file_size(path);
    folder.file("the old content", writer.file);
    // Densely where the headers and an archive's directory lie.
    for (rlim_t room = 0; room < size; room += room < 200 || room + 400 > size ? 7 : 199) {
      const rlim_t previous = limit_file_size(room);
      const auto result = fails_with([&] { writer.save(path); }, {path, "cannot write", "File too large"});
      limit_file_size(previous);
      ASSERT_TRUE(result) << writer.file << " with room for " << room;
      ASSERT_EQ(content_of(path), "the old content") << writer.file << " with room for " << room;
      ASSERT_EQ(folder.entry_count(), 1) << writer.file << " with room for " << room;
    }
  }
  std::signal(SIGXFSZ, handler);
}

TEST(FullDisk, AtAnySystemCallLosesNothing) {
  if (prctl(PR_GET_SECCOMP) < 0) GTEST_SKIP() << "this kernel cannot make system calls fail";
  for (const Writer& writer : writers) {
    for (const uint32_t call : {SYS_openat, SYS_pwrite64, SYS_fsync, SYS_close, SYS_renameat}) {
      SCOPED_TRACE(std::string(writer.file) + ", system call " + std::to_string(call));
      const Folder folder;
      const std::string path = folder.file("the old content", writer.file);
      expect_in_child([&] {
        if (!make_fail(call, ENOSPC)) return ::testing::AssertionFailure() << "the filter was refused";
        return fails_with([&] { writer.save(path); }, {path, "No space left on device"});
      });
      EXPECT_EQ(content_of(path), "the old content");
      EXPECT_EQ(folder.entry_count(), 1);
    }
  }
}

}  // namespace
}  // namespace kiln::test
