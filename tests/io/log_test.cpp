// The log, through its CSV file. tests/python/test_watching.py reads its events with TensorBoard.
#include <thread>

#include "files.h"
#include "kiln/detail/download.h"
#include "kiln/detail/gpu.h"

namespace kiln::test {
namespace {

SummaryWriter log_in(const Folder& folder) {
  return SummaryWriter(folder / "log", {.events = SummaryWriter::can_write_events()});
}

std::vector<double> logged(const Folder& folder, const std::string& column) {
  return io::load_table(folder / "log/scalars.csv").column(column).values.to_vector<double>();
}

KILN_DEVICE_SUITE(Log);

TEST_P(Log, KeepsEachValueOfAnOverwrittenTensorAndNeverWaits) {
  const Folder folder;
  const Tensor count = zeros({}, {.device = device()});
  auto step = compile(
      [&](const Tensor& x) {
        count += x;
        return count * 2;
      },
      {.fixed = true});
  const Tensor one = ones({}, {.device = device()});
  for (int i = 0; i < 3; ++i) step(one);
  count.zero_();

  SummaryWriter log = log_in(folder);
  std::vector<double> wanted;
  const int64_t waits = detail::gpu::synchronization_count();
  for (int i = 1; i <= 200; ++i) {
    log.add_scalar("result", step(one), i);
    log.add_scalar("count", count, i);
    log.add_scalar("number", -i, i);
    wanted.insert(wanted.end(), {2.0 * i, 1.0 * i, -1.0 * i});
  }
  log.close();
  EXPECT_EQ(detail::gpu::synchronization_count(), waits);
  EXPECT_EQ(logged(folder, "value"), wanted);
}

TEST_P(Log, DownloadsAnyLayoutFromAnyStream) {
  const StreamScope scope(Stream::create(device()));
  const Tensor values = arange(6).view({2, 3}).to({.dtype = DType::bf16, .device = device()});
  const detail::Download download(values.t());
  values.zero_();
  Stream::current(device()).synchronize();
  ASSERT_TRUE(download.has_arrived());
  EXPECT_EQ(download.values().to_vector<int>(), (std::vector{0, 3, 1, 4, 2, 5}));
}

TEST(LogFiles, LoseNothingToAFullDisk) {
  const Folder folder;
  expect_in_child([&] {
    SummaryWriter log = log_in(folder);
    log.add_scalar("loss", 0.5, 0);
    std::signal(SIGXFSZ, SIG_IGN);
    const rlim_t room = limit_file_size(std::filesystem::file_size(folder / "log/scalars.csv") + 10);
    const auto refused = fails_with([&] { log.add_scalar("loss", 1.5, 1); }, {"add_scalar", "cannot write"});
    const auto still_refused = fails_with([&] { log.flush(); }, {"flush", folder / "log"});
    limit_file_size(room);
    log.add_scalar("loss", 2.5, 2);
    log.close();
    return refused ? still_refused : refused;
  });
  EXPECT_EQ(logged(folder, "value"), (std::vector{0.5, 1.5, 2.5}));
}

TEST(LogFiles, TakeThePointsOfSeveralThreadsAndWriters) {
  const Folder folder;
  {
    std::array<SummaryWriter, 2> logs{log_in(folder), log_in(folder)};
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int number = 0; number < 4; ++number) {
      threads.emplace_back([&logs, number] {
        for (int i = 0; i < 100; ++i) logs.at(number % 2).add_scalar("thread " + std::to_string(number), number, i);
      });
    }
  }
  const std::vector<double> steps = logged(folder, "step"), numbers = logged(folder, "value");
  std::array<int, 4> next{};
  for (size_t row = 0; row < steps.size(); ++row) ASSERT_EQ(steps[row], next.at(static_cast<size_t>(numbers[row]))++);
  EXPECT_EQ(steps.size(), 400);
}

TEST(LogFiles, RefuseBadCallsByName) {
  const Folder folder;
  SummaryWriter log = log_in(folder);
  EXPECT_TRUE(fails_with([&] { log.add_scalar("loss", ones({2}), 0); }, {"one element", "loss", "[2]"}));
  EXPECT_TRUE(fails_with([&] { log.add_scalar("loss", Tensor(), 0); }, {"undefined"}));
  EXPECT_TRUE(fails_with([&] { log.add_scalar("caf\xe9", 1, 0); }, {"UTF-8"}));
  auto step = compile([&](const Tensor& x) { log.add_scalar("loss", x, 0); });
  EXPECT_TRUE(fails_with([&] { step(ones({})); }, {"add_scalar", "compiled"}));
  log = log_in(folder);
  log.close();
  EXPECT_TRUE(fails_with([&] { log.add_scalar("loss", 1, 0); }, {"closed"}));
  EXPECT_TRUE(fails_with([&] { SummaryWriter(folder.file("x"), {.events = false}); }, {"sample", "folder"}));
  folder.file("name,age\nAda,3", "scalars.csv");
  EXPECT_TRUE(fails_with([&] { SummaryWriter(folder / "", {.events = false}); }, {"name,age", "not a log's"}));
  EXPECT_EQ(content_of(folder / "scalars.csv"), "name,age\nAda,3");
  if (SummaryWriter::can_write_events()) return;
  EXPECT_TRUE(fails_with([&] { SummaryWriter{folder / "log"}; }, {"libisal-dev", "events"}));
}

}  // namespace
}  // namespace kiln::test
