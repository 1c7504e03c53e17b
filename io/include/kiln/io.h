#pragma once

#include <map>
#include <string>
#include <vector>

#include "kiln/io/batches.h"
#include "kiln/io/image.h"
#include "kiln/io/image_folder.h"
#include "kiln/io/table.h"
#include "kiln/state_dict.h"

/// Reading and writing tensors. A file's format is found from its content, whatever its name: safetensors, .npy,
/// .npz, what `torch.save` writes, IDX, an index of shards or a table of text, each gzipped or not. Tensors are loaded
/// on the CPU, contiguous. Elements of a type that kiln lacks are widened where that loses nothing, and are otherwise
/// an error. Every error names the file.
namespace kiln::io {

/// Text that is stored beside a file's tensors.
using Metadata = std::map<std::string, std::string>;

/// The array of a file that holds exactly one. A table gives [rows, columns], as `Table::to_tensor` does.
Tensor load_tensor(const std::string& path, const TableOptions& options = {});

/// Options of `load`.
struct LoadOptions {
  std::vector<std::string> names = {};  ///< The arrays or columns to give, if not all. The others are not read.
  TableOptions table = {};              ///< Only for a table.
  std::string prefix = {};              ///< With "model", gives only "model.x" and its like, and calls it "x".
};

/// A file's arrays, or the columns of a table with a header. Where the file has no names, its one array is called
/// "data". An index such as "model.safetensors.index.json" gives the arrays of the files that it lists. In a file of
/// `torch.save`, nested dicts and lists give dotted names. Nothing in it is executed, and an object that is neither a
/// tensor nor plain data is an error, unless the options leave it out.
StateDict load(const std::string& path, const LoadOptions& options = {});

/// A file's metadata, without reading its arrays; empty if it has none. That of `torch.save` is the numbers and texts
/// that stand beside the tensors, such as an epoch.
Metadata load_metadata(const std::string& path);

/// Options of `save`.
struct SaveOptions {
  Metadata metadata = {};  ///< Only safetensors can hold it.
};

/// Writes tensors, from any device and with any strides: as .npz or .npy (one tensor) if `path` ends so, else as
/// safetensors. An extension of another format, such as ".png", is an error. NumPy has no bf16, so its formats get
/// the same values as f32. Whatever happens meanwhile, `path` holds either its old content or all of the new, which
/// is on the disk when this returns. An existing file keeps its permissions, and a symbolic link is followed.
void save(const std::string& path, const StateDict& tensors, const SaveOptions& options = {});

/// As `save`, for one tensor. Where the format has names, it is called "data".
void save_tensor(const std::string& path, const Tensor& tensor, const SaveOptions& options = {});

}  // namespace kiln::io
