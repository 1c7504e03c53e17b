#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kiln/io/dataset.h"
#include "kiln/ops/window.h"

namespace kiln::io {

/// Options of `ImageFolder`.
struct ImageFolderOptions {
  std::string mode = "rgb";  ///< As for `load_image`.
  /// Scale each picture until it just covers this size, and cut that out of its middle.
  std::optional<Size2d> size = {};
  std::function<Tensor(const Tensor&)> transform = {};  ///< Applied after that, on several threads at once.
  /// The classes in the order of their labels, such as another folder's. By default they are the subfolders, sorted.
  std::vector<std::string> classes = {};
};

/// The pictures in a folder that has a subfolder for each class. A sample is a picture, u8 [channels, height, width],
/// and its label, an i64 scalar. Hidden files and folders, and files whose extension is not a picture's, are passed
/// over. A picture that cannot be read is an error that gives its path.
class ImageFolder : public Dataset {
 public:
  /// A picture's file, and its class as an index into `classes`.
  struct Sample {
    std::string path;
    int64_t label;
  };

  /// Lists the files, at any depth, and reads none.
  explicit ImageFolder(const std::string& root, const ImageFolderOptions& given = {});

  int64_t size() const override { return std::ssize(samples); }
  TensorList get(int64_t index) const override;
  std::string describe(int64_t index) const override;

  /// Decodes every picture, on all the CPU's threads, and leaves out those that fail. Returns their errors.
  std::vector<std::string> drop_unreadable();

  /// The options. All but `classes` may be changed while no pass runs, and so may `samples`.
  ImageFolderOptions options;
  std::vector<std::string> classes;      ///< A subfolder with no picture is no class.
  std::vector<Sample> samples;           ///< Sorted by the class's name, and then by path.
  std::vector<std::string> passed_over;  ///< The files that are neither hidden nor samples.
};

}  // namespace kiln::io
