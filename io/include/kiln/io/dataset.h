#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "kiln/state_dict.h"

namespace kiln::detail {
class ArrayInFile;
}

namespace kiln::io {

/// Samples that are made one at a time, when `batches` asks for them, and so need not fit in memory together. For one
/// of your own, override `size` and `get`.
class Dataset {
 public:
  virtual ~Dataset() = default;

  /// The number of samples.
  virtual int64_t size() const = 0;
  /// The CPU tensors of one sample, such as a picture and its label. Several threads may call it at once. Under
  /// `batches`, its random ops draw from a sequence that only the pass and the sample decide.
  virtual TensorList get(int64_t index) const = 0;
  /// What errors call a sample, by default "sample 12".
  virtual std::string describe(int64_t index) const;
};

/// Some samples of another dataset, such as those that are held out.
class Subset : public Dataset {
 public:
  Subset(std::shared_ptr<const Dataset> dataset, std::vector<int64_t> indices);
  template <std::derived_from<Dataset> Whole>
  Subset(Whole dataset, std::vector<int64_t> indices)
      : Subset(std::make_shared<Whole>(std::move(dataset)), std::move(indices)) {}

  int64_t size() const override { return std::ssize(indices_); }
  TensorList get(int64_t index) const override;
  std::string describe(int64_t index) const override;

 private:
  std::shared_ptr<const Dataset> dataset_;
  std::vector<int64_t> indices_;
};

/// The rows of arrays in .npy or safetensors files, which stay on the disk: a sample is one row of each. It reads only
/// the rows that are asked for, and keeps none. Elements are widened as by `load`.
class ArrayDataset : public Dataset {
 public:
  /// From files that hold one array each.
  explicit ArrayDataset(const std::vector<std::string>& paths);
  /// From these arrays of a safetensors file.
  ArrayDataset(const std::string& path, const std::vector<std::string>& names);

  int64_t size() const override;
  TensorList get(int64_t index) const override;
  /// Rows `start` up to, and without, `stop` of each array, such as a window of a long text's tokens.
  TensorList rows(int64_t start, int64_t stop) const;

 private:
  void add(const std::string& path, const std::vector<std::string>& names);

  std::vector<std::shared_ptr<const detail::ArrayInFile>> arrays_;
};

/// The arrays of a .npy or safetensors file, or those that are named, mapped into memory: the system reads a page when
/// it is first used. Writes change only this process's copy. Nothing may shorten or write into the file meanwhile,
/// though `save` may replace it. An array whose elements need converting is read instead, if it has at most 64 MiB.
StateDict map_tensors(const std::string& path, const std::vector<std::string>& names = {});
/// The same for a file that holds one array.
Tensor map_tensor(const std::string& path);

}  // namespace kiln::io
