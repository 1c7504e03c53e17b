#include <kiln/detail/gpu.h>

#include <algorithm>
#include <numeric>

#include "support/support.h"

namespace kiln::test {
namespace {

using Rows = std::vector<std::vector<int64_t>>;

KILN_DEVICE_SUITE(Batches);

Rows pass_over(const io::Batches<1>& batches) {
  Rows rows;
  for (const auto& [x] : batches) rows.push_back(x.to_vector<int64_t>());
  EXPECT_EQ(std::ssize(rows), batches.size());
  return rows;
}

TEST_P(Batches, InOrderAreViewsWithASmallerLastOne) {
  const Tensor x = indices({0, 1, 2, 3, 4});
  EXPECT_EQ(pass_over(io::batches(x, {.size = 2})), (Rows{{0, 1}, {2, 3}, {4}}));
  EXPECT_EQ(pass_over(io::batches(x, {.size = 2, .drop_last = true})), (Rows{{0, 1}, {2, 3}}));
  EXPECT_EQ(pass_over(io::batches(x, {.size = INT64_MAX})), (Rows{{0, 1, 2, 3, 4}}));
  EXPECT_EQ(pass_over(io::batches(x, {.size = 6, .drop_last = true})), Rows{});
  EXPECT_EQ(pass_over(io::batches(indices({}), {.size = 2, .shuffle = true})), Rows{});
  EXPECT_EQ((*io::batches(x, {.size = 2}).begin())[0].raw_data(), x.raw_data());
}

TEST_P(Batches, EachShuffledPassIsANewPermutationThatTheSeedRepeats) {
  const auto batches = io::batches(arange(50, on_device(DType::i64)), {.size = 8, .shuffle = true});
  manual_seed(3);
  const Rows first = pass_over(batches);
  EXPECT_NE(pass_over(batches), first);
  manual_seed(3);
  EXPECT_EQ(pass_over(batches), first);

  std::vector<int64_t> seen, all(50);
  for (const auto& batch : first) seen.insert(seen.end(), batch.begin(), batch.end());
  std::iota(all.begin(), all.end(), 0);
  EXPECT_NE(seen, all);
  EXPECT_TRUE(std::ranges::is_permutation(seen, all));
}

TEST_P(Batches, KeepTheRowsOfAllTensorsTogether) {
  const Tensor rows = arange(21, on_device());
  int64_t count = 0;
  for (const auto& [x, y, on_host] : io::batches({rows.unsqueeze(1).expand({21, 3}), rows * 2, rows.to(Device::cpu())},
                                                 {.size = 4, .shuffle = true})) {
    EXPECT_EQ(x.device(), device());
    EXPECT_TRUE(is_close(x.select(1, 2), on_host, 0));
    EXPECT_TRUE(is_close(y, on_host * 2, 0));
    count += x.size(0);
  }
  EXPECT_EQ(count, 21);
}

TEST_P(Batches, OwnTheirTensorsAndNeverWaitForTheDevice) {
  const auto batches =
      io::batches(full({10, 2}, 3.0, on_device()), ones({10}, on_device()), {.size = 5, .shuffle = true});
  const Tensor total = zeros({5}, on_device());
  const int64_t before = detail::gpu::synchronization_count();
  for (const auto& [x, y] : batches) total.copy_(total + x.select(1, 0) + y);
  EXPECT_EQ(detail::gpu::synchronization_count(), before);
  EXPECT_TRUE(has_values(total, {8, 8, 8, 8, 8}));
}

TEST_P(Batches, ResumeAfterAnyBatchInTheSameOrder) {
  const Tensor x = arange(7, on_device(DType::i64));
  for (const io::BatchOptions& options : {io::BatchOptions{3, true}, {3, true, true}, {3, false}}) {
    const auto whole = io::batches(x, options);
    Rows rows;
    std::vector<std::pair<io::BatchPlace, RandomState>> places;
    while (whole.epoch() < 2) {
      for (const auto& [batch] : whole) {
        rows.push_back(batch.to_vector<int64_t>());
        places.emplace_back(whole.place(), random_state());
      }
    }
    for (size_t done = 1; done <= rows.size(); ++done) {
      auto resumed = io::batches(x, options);
      resumed.set_place(places[done - 1].first);
      set_random_state(places[done - 1].second);
      Rows rest;
      while (resumed.epoch() < 2) {
        for (const auto& [batch] : resumed) rest.push_back(batch.to_vector<int64_t>());
      }
      EXPECT_EQ(rest, Rows(rows.begin() + static_cast<ptrdiff_t>(done), rows.end())) << "after " << done;
    }
  }
}

TEST_P(Batches, APlaceHoldsForOnePassOfAnyBatchSize) {
  auto batches = io::batches(indices({10, 11, 12, 13}), {.size = 2, .shuffle = true});
  batches.set_place({.epoch = 5, .row = 1, .order = tensor<int64_t>({2, 0, 3, 1})});
  EXPECT_EQ((*batches.begin())[0].to_vector<int64_t>(), (std::vector<int64_t>{10, 13}));
  EXPECT_EQ(batches.place().row, 3);
  EXPECT_EQ(pass_over(batches).size(), 2);
  EXPECT_EQ(batches.epoch(), 6);
  EXPECT_EQ(batches.place().row, 0);
}

TEST(BatchArguments, APlaceMustFitTheData) {
  auto shuffled = io::batches(ones({3}), {.shuffle = true}), plain = io::batches(ones({3}), {});
  EXPECT_TRUE(fails_with([&] { plain.set_place({.row = 4}); }, {"row 4", "3 rows"}));
  EXPECT_TRUE(fails_with([&] { plain.set_place({.epoch = -1}); }, {"epoch", "-1"}));
  EXPECT_TRUE(fails_with([&] { plain.set_place({.order = arange(3)}); }, {"not shuffled"}));
  EXPECT_TRUE(fails_with([&] { shuffled.set_place({.row = 1}); }, {"no order"}));
  EXPECT_TRUE(fails_with([&] { shuffled.set_place({.order = arange(4)}); }, {"[4]", "3 rows"}));
  EXPECT_TRUE(fails_with([&] { shuffled.set_place({.order = tensor<int64_t>({0, 2, 2})}); }, {"2 is repeated"}));
}

TEST(BatchArguments, AreChecked) {
  EXPECT_TRUE(fails_with([] { io::batches(ones({4, 2}), ones({3}), {.size = 2}); }, {"io::batches", "[3]", "[4, 2]"}));
  EXPECT_TRUE(fails_with([] { io::batches(ones({4}), {.size = 0}); }, {"size", "is 0"}));
  EXPECT_TRUE(fails_with([] { io::batches(ones({}), {.size = 1}); }, {"scalar"}));
  EXPECT_TRUE(fails_with([] { io::batches(ones({4}), Tensor(), {.size = 1}); }, {"tensor 1 is undefined"}));
}

}  // namespace
}  // namespace kiln::test
