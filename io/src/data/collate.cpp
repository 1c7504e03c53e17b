#include <algorithm>
#include <cstring>

#include "batch_loader.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"

namespace kiln::detail {
namespace {

struct Collator {
  const std::vector<TensorList>& samples;
  const io::BatchOptions& options;
  const std::function<std::string(size_t)>& describe;

  void check_sample(size_t i) const {
    if (samples[i].empty()) fail("io::batches: ", describe(i), " has no tensor");
    if (samples[i].size() != samples[0].size()) {
      fail("io::batches: ", describe(0), " has ", samples[0].size(), " tensors, but ", describe(i), " has ",
           samples[i].size());
    }
    for (size_t field = 0; field < samples[i].size(); ++field) {
      const Tensor& tensor = samples[i][field];
      if (tensor.defined() && tensor.device().is_cpu()) continue;
      fail("io::batches: tensor ", field, " of ", describe(i),
           tensor.defined() ? " is on a GPU. Keep samples on the CPU, and give the option device" : " is undefined");
    }
  }

  void require_alike(size_t field, bool is_padded) const {
    const Tensor& first = samples[0][field];
    if (is_padded && first.rank() == 0)
      fail("io::batches: tensor ", field, " of ", describe(0), " is a scalar, which cannot be padded");
    for (size_t i = 1; i < samples.size(); ++i) {
      const Tensor& tensor = samples[i][field];
      Shape wanted = first.shape();
      if (is_padded && tensor.rank() > 0) wanted[0] = tensor.size(0);
      if (tensor.shape() == wanted && tensor.dtype() == first.dtype()) continue;
      fail("io::batches: tensor ", field, " is ", first.dtype(), ' ', first.shape(), " in ", describe(0), " but ",
           tensor.dtype(), ' ', tensor.shape(), " in ", describe(i),
           tensor.shape() == wanted
               ? ""
               : ". Give pictures one size, as ImageFolder's option size does; pad_values lets a first dimension vary");
    }
  }

  int64_t padded_length(size_t field) const {
    const auto longest = std::ranges::max_element(samples, {}, [&](const TensorList& s) { return s[field].size(0); });
    const int64_t length = (*longest)[field].size(0);
    if (options.buckets.empty()) return length;
    const auto bucket = std::ranges::lower_bound(options.buckets, length);
    if (bucket == options.buckets.end()) {
      fail("io::batches: tensor ", field, " of ", describe(longest - samples.begin()), " has length ", length,
           ", but the largest bucket is ", options.buckets.back());
    }
    return *bucket;
  }

  Tensor stacked(size_t field) const {
    const bool is_padded = field < options.pad_values.size() && options.pad_values[field].has_value();
    require_alike(field, is_padded);
    const Tensor& first = samples[0][field];
    Shape shape = first.shape();
    if (is_padded) shape[0] = padded_length(field);
    shape.insert(0, std::ssize(samples));
    Tensor batch = is_padded ? full(shape, *options.pad_values[field], first.options()) : empty(shape, first.options());
    const size_t row_bytes = batch.nbytes() / samples.size();
    for (size_t i = 0; i < samples.size(); ++i) {
      const Tensor piece = samples[i][field].contiguous();
      if (piece.numel() > 0) std::memcpy(address_of(batch) + i * row_bytes, address_of(piece), piece.nbytes());
    }
    return batch;
  }
};

}  // namespace

TensorList collate(const std::vector<TensorList>& samples, const io::BatchOptions& options,
                   const std::function<std::string(size_t)>& describe) {
  const Collator collator{samples, options, describe};
  for (size_t i = 0; i < samples.size(); ++i) collator.check_sample(i);
  require(options.pad_values.size() <= samples[0].size(), "io::batches: there are ", options.pad_values.size(),
          " pad_values, but a sample has ", samples[0].size(), " tensors");
  TensorList batch;
  for (size_t field = 0; field < samples[0].size(); ++field) batch.push_back(collator.stacked(field));
  return batch;
}

}  // namespace kiln::detail
