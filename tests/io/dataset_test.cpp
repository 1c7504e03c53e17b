#include <kiln/kernel/require.h>

#include <atomic>
#include <latch>

#include "io/files.h"

namespace kiln::test {
namespace {

class MadeSamples : public io::Dataset {
 public:
  MadeSamples(int64_t count, std::function<TensorList(int64_t)> make) : count_(count), make_(std::move(make)) {}

  int64_t size() const override { return count_; }
  TensorList get(int64_t index) const override { return make_(index); }

 private:
  int64_t count_;
  std::function<TensorList(int64_t)> make_;
};

TensorList noise_and_index(int64_t index) { return {rand({2}) + randn({2}), full({}, index)}; }

/// The tensors of a pass's batches, each joined.
TensorList joined_pass(const io::Batches<2>& batches) {
  TensorList firsts, seconds;
  for (const auto& [first, second] : batches) {
    firsts.push_back(first);
    seconds.push_back(second);
  }
  return {cat(firsts), cat(seconds)};
}

KILN_DEVICE_SUITE(DatasetBatches);

TEST_P(DatasetBatches, OnlyTheSeedDecidesThem) {
  const MadeSamples data(23, noise_and_index);
  manual_seed(5);
  const auto plain = io::batches(data, {.size = 4, .shuffle = true});
  const TensorList first = joined_pass(plain), second = joined_pass(plain);
  const RandomState after = random_state();
  EXPECT_TRUE(has_same_bits(sort(first[1]).values, arange(23)));
  EXPECT_FALSE(equal(first[1], second[1]));
  EXPECT_FALSE(any(first[0].view({-1, 1}) == second[0].flatten()).item<bool>());
  EXPECT_EQ(sum(first[0].view({-1, 1}) == first[0].flatten()).item<int64_t>(), 46);

  for (const auto& [size, workers, prefetch] : {std::array{4, 1, 0}, {1, 3, 2}, {7, 2, 1}, {50, 5, 9}}) {
    manual_seed(5);
    const auto batches = io::batches(
        data, {.size = size, .shuffle = true, .num_workers = workers, .prefetch = prefetch, .device = device()});
    for (const TensorList& wanted : {first, second}) {
      const TensorList found = joined_pass(batches);
      EXPECT_EQ(found[0].device(), device());
      EXPECT_TRUE(has_same_bits(found[0], wanted[0]) && has_same_bits(found[1], wanted[1])) << workers;
    }
    EXPECT_EQ(random_state(), after);
  }
}

TEST_P(DatasetBatches, ACheckpointResumesInsideAPass) {
  const Folder folder;
  const MadeSamples data(11, noise_and_index);
  nn::Linear model(1, 1);
  for (const bool shuffle : {false, true}) {
    auto whole = io::batches(data, {.size = 3, .shuffle = shuffle, .drop_last = true, .num_workers = 2});
    TensorList wanted, found;
    while (whole.epoch() < 2) {
      for (const auto& [x, index] : whole) {
        wanted.push_back(x + rand({1}));
        if (wanted.size() == 2) Checkpoint(model, {{"batches", whole}}).save(folder / "run");
      }
    }
    auto resumed =
        io::batches(data, {.size = 3, .shuffle = shuffle, .drop_last = true, .num_workers = 1, .device = device()});
    Checkpoint(model, {{"batches", resumed}}).load(folder / "run");
    while (resumed.epoch() < 2) {
      for (const auto& [x, index] : resumed) found.push_back(x.to(Device::cpu()) + rand({1}));
    }
    EXPECT_TRUE(has_same_bits(cat(found), cat(wanted).slice(0, 6)));
  }
}

// On a GPU the steps lag behind the host, so memory that was used again too early would show in the sums.
TEST_P(DatasetBatches, UploadsKeepStepWithTheirReader) {
  const int64_t side = device().is_cuda() ? 1024 : 8, count = device().is_cuda() ? 240 : 24;
  const MadeSamples data(count, [&](int64_t index) { return TensorList{full({side, side}, index, {DType::f32})}; });
  const Tensor load = ones({4 * side, 4 * side}, on_device());
  for (const int64_t size : {1, 3}) {  // on each side of the size up to which uploads pass through pinned memory
    const Tensor total = zeros({}, on_device(DType::f64));
    auto step = compile([&](const Tensor& x) { total += sum(x.to(DType::f64)) + 0 * sum(matmul(load, load)); });
    size_t start = 0, most = 0;
    int64_t done = 0;
    for (const auto& [x] : io::batches<1>(data, {.size = size, .num_workers = 3, .device = device()})) {
      step(x);
      most = memory_stats(device()).reserved_bytes;
      if (++done == 4) start = most;
    }
    EXPECT_EQ(total.item<int64_t>(), side * side * count * (count - 1) / 2);
    EXPECT_LT(most, start + (size_t{200} << 20));
  }
}

TEST(DatasetWorkers, RunAtOnceAndOnlyAsFarAheadAsAsked) {
  std::latch together(3);
  std::atomic<int64_t> loaded = 0;
  const MadeSamples data(1000, [&](int64_t index) {
    if (index < 3) together.arrive_and_wait();
    ++loaded;
    return noise_and_index(index);
  });
  const auto batches = io::batches(data, {.size = 3, .num_workers = 3, .prefetch = 2});
  EXPECT_TRUE(has_values((*batches.begin())[1], {0, 1, 2}));
  EXPECT_LE(loaded, 9);
}

TEST(DatasetWorkers, TheFirstBadSampleIsReportedAtItsBatch) {
  const MadeSamples data(40, [](int64_t index) {
    require(index < 13, "no good");
    return noise_and_index(index);
  });
  for (const int64_t workers : {0, 4}) {
    int64_t rows = 0;
    const auto pass = [&] {
      for (const auto& [x, index] : io::batches(data, {.size = 6, .num_workers = workers})) rows += x.size(0);
    };
    EXPECT_TRUE(fails_with(pass, {"io::batches", "sample 13", "no good"}));
    EXPECT_EQ(rows, 12);
  }
}

TEST(DatasetWorkers, GiveTheBatchesOfTensorsThatOneThreadDoes) {
  const Tensor x = randn({3, 10}).t(), y = arange(10);
  manual_seed(1);
  const TensorList wanted = joined_pass(io::batches(x, y, {.size = 4, .shuffle = true}));
  const RandomState after = random_state();
  manual_seed(1);
  const TensorList found = joined_pass(io::batches(x, y, {.size = 4, .shuffle = true, .num_workers = 2}));
  EXPECT_TRUE(has_same_bits(found[0], wanted[0]) && has_same_bits(found[1], wanted[1]));
  EXPECT_EQ(random_state(), after);
}

TEST(DatasetPadding, GrowsToABucketOrToTheLongest) {
  const MadeSamples data(5, [](int64_t length) { return TensorList{arange(1, length + 1), ones({length, 1})}; });
  std::vector<Shape> shapes;
  for (const auto& [x, y] : io::batches(data, {.size = 2, .buckets = {1, 4, 9}, .pad_values = {0, -100}}))
    shapes.push_back(y.shape());
  EXPECT_EQ(shapes, (std::vector<Shape>{{2, 1, 1}, {2, 4, 1}, {1, 4, 1}}));
  const auto [tokens, targets] = *io::batches(data, {.size = 3, .pad_values = {7, -100}}).begin();
  EXPECT_TRUE(has_values(tokens, {7, 7, 1, 7, 1, 2}));
  EXPECT_TRUE(has_values(targets, {-100, -100, 1, -100, 1, 1}));

  const auto pass = [&](const io::BatchOptions& options) {
    return [&, options] { joined_pass(io::batches(data, options)); };
  };
  EXPECT_TRUE(fails_with(pass({.size = 5, .buckets = {3}}), {"sample 4", "length 4", "largest bucket is 3"}));
  EXPECT_TRUE(fails_with(pass({.size = 2, .buckets = {4}}), {"tensor 1", "[0, 1] in sample 0", "pad_values"}));
  EXPECT_TRUE(fails_with(pass({.pad_values = {0, 0, 0}}), {"3 pad_values", "2 tensors"}));
  EXPECT_TRUE(fails_with(pass({.buckets = {4, 4}}), {"rise"}));
}

TEST(DatasetArguments, AreChecked) {
  const MadeSamples data(4, noise_and_index);
  EXPECT_TRUE(fails_with([&] { *io::batches<3>(data, {}).begin(); }, {"2 tensors", "io::batches<2>"}));
  EXPECT_TRUE(fails_with([&] { io::batches(data, {.num_workers = -1}); }, {"num_workers", "-1"}));
  EXPECT_TRUE(fails_with([&] { io::Subset(data, {0, 4}); }, {"no sample 4 among 4"}));
  EXPECT_TRUE(fails_with([] { io::batches(ones({2}), {.buckets = {2}}); }, {"for a dataset"}));
  EXPECT_TRUE(fails_with([] { io::batches(ones({2}).requires_grad_(), {.num_workers = 1}); }, {"gradient"}));
  EXPECT_TRUE(has_values(joined_pass(io::batches(io::Subset(data, {3, 0, 3}), {.size = 2}))[1], {3, 0, 3}));
}

}  // namespace
}  // namespace kiln::test
