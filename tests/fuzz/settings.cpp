// The short texts that kiln takes from its surroundings. An input's first byte says which the rest is.
#include "core/src/cpu_quota.h"
#include "core/src/rtc/disk_cache.h"
#include "target.h"

namespace kiln::test::fuzz {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

bool run_device(const std::string& text) {
  Device device;
  try {
    device = Device::parse(text);
  } catch (const Error&) {
    return false;
  }
  check(Device::parse(to_string(device)) == device, "a device's name comes back");
  return true;
}

// The files' contents, then OMP_NUM_THREADS, with a zero byte between each.
bool run_quota(const std::string& text) {
  if (text.find("..") != std::string::npos) return false;  // it would lead out of the folder
  const Texts files{"proc/self/mountinfo", "proc/self/cgroup", "cg/a/cpu.max", "cg/cpu.cfs_quota_us",
                    "cg/cpu.cfs_period_us"};
  Texts parts = split(text, '\0');
  parts.resize(files.size() + 1);
  for (size_t i = 0; i < files.size(); ++i) {
    fs::create_directories(fs::path(scratch() / files[i]).parent_path());
    scratch().file(parts[i], files[i]);
  }
  const std::optional<double> quota = detail::cpu_quota(scratch() / "");
  const int threads = detail::default_thread_count(nullptr, 8, quota);
  check(threads >= 1 && threads <= 8, "a quota leaves from one thread to one for each core");
  check(detail::default_thread_count(parts.back().c_str(), 8, quota) >= 1, "there is a thread");
  return quota.has_value();
}

// The path of the cache's only entry.
std::string write_entry(const std::string& code) {
  detail::rtc::DiskCache(scratch() / "cache").write("key", code);
  return fs::directory_iterator(scratch() / "cache")->path();
}

bool run_cache(const std::string& entry) {
  std::ofstream(write_entry(""), std::ios::binary) << entry;
  const std::optional<std::string> code = detail::rtc::DiskCache(scratch() / "cache").read("key");
  if (code) check(content_of(write_entry(*code)) == entry, "the cache reads only what it would write");
  return code.has_value();
}

Texts seeds() {
  return {"dcpu", "dbest", "k" + content_of(write_entry("some\ncode")),
          "q2 1 0:9 / /cg rw - cgroup2 none rw\n\0"s + "0::/a/b\n\0"s + "150000 100000\n\0\0\0"s + "4,2",
          "q2 1 0:9 /a /cg rw - cgroup cgroup rw,cpu\n\0"s + "4:cpu,cpuacct:/a/b\n\0\0"s + "200000\0"s + "100000"};
}

bool run(const std::string& input) {
  if (input.starts_with('d')) return run_device(input.substr(1));
  if (input.starts_with('q')) return run_quota(input.substr(1));
  return input.starts_with('k') && run_cache(input.substr(1));
}

}  // namespace

constinit const Target settings_target{"settings", seeds,
                                       "dcuda: cgroup cgroup2 ,cpu max -1 1e308 1e-308 2147483648 kiln", run};

}  // namespace kiln::test::fuzz
