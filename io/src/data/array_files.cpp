// Arrays that stay in their files. ArrayDataset copies rows with pread, and not out of a mapping, whose pages would
// count towards the process's memory until the system took them back.
#include <sys/mman.h>

#include "kiln/blob.h"
#include "kiln/io/dataset.h"
#include "src/file_errors.h"
#include "src/format.h"
#include "src/stored_array.h"
#include "src/text.h"

namespace kiln::detail {
namespace {

constexpr uint64_t most_bytes_read_for_a_mapping = uint64_t{64} << 20;

/// Runs of `run` bytes that start `step` apart in a file, read one after another. It leaves the file's position alone.
class FileRuns final : public ByteSource {
 public:
  FileRuns(const InputFile& file, uint64_t offset, uint64_t run, uint64_t step)
      : descriptor_(file.descriptor()), offset_(offset), run_(run), step_(step) {}

  void read(void* to, size_t bytes, const char* what) override {
    for (auto* next = static_cast<std::byte*>(to); bytes > 0;) {
      const uint64_t in_run = done_ % run_, place = offset_ + done_ / run_ * step_ + in_run;
      const size_t count = descriptor_.read_at(place, next, std::min<uint64_t>(bytes, run_ - in_run));
      require(count > 0, "the file has been cut short since it was opened: it has no byte ", place, ", inside ", what);
      next += count;
      done_ += count;
      bytes -= count;
    }
  }

 private:
  uint64_t remaining(uint64_t expected) override { return expected; }

  const Descriptor& descriptor_;
  uint64_t offset_, run_, step_, done_ = 0;
};

std::map<std::string, PlacedArray> place_arrays(InputFile& file, const std::vector<std::string>& names) {
  require(!file.is_gzipped(), "a gzipped file cannot be read in parts; unpack it first");
  const Format& format = format_of(file);
  if (&format == &safetensors_format) return place_safetensors(file, names);
  require(&format == &npy_format, "only .npy and safetensors files can be read in parts, but the file's format is ",
          format.name, "; io::load and io::save convert it");
  pick({Format::unnamed}, names);
  return {{Format::unnamed, place_npy(file)}};
}

const std::string& only_name(const std::map<std::string, PlacedArray>& arrays, const char* advice) {
  require(!arrays.empty(), "the file holds no array");
  require(arrays.size() == 1, "the file holds the arrays ", list_of(keys_of(arrays)), "; ", advice);
  return arrays.begin()->first;
}

// Each array has a mapping of its own, which ends with its tensor.
Tensor map_array(const InputFile& file, const std::string& name, const PlacedArray& array) {
  const StoredArray& stored = array.stored;
  if (stored.bytes() == 0 || !stored.is_stored_as_is() || array.offset % stored.type().size != 0) {
    require(stored.bytes() <= most_bytes_read_for_a_mapping, "the array ", excerpt(name),
            " cannot be mapped, since its elements must be converted or aligned to become ", stored.type().dtype,
            "; io::ArrayDataset reads it in parts, and io::load whole");
    FileRuns elements(file, array.offset, stored.bytes(), 0);
    return array.upright(stored.read(elements));
  }
  const uint64_t skipped = array.offset % static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  const size_t length = skipped + stored.bytes();
  void* const start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                           file.descriptor().get(), static_cast<off_t>(array.offset - skipped));
  require_system(start != MAP_FAILED, "map the file");
  const std::shared_ptr<void> mapping(start, [length](void* address) { munmap(address, length); });
  void* const elements = static_cast<std::byte*>(start) + skipped;
  return array.upright(
      from_blob(elements, stored.shape(), {.dtype = stored.type().dtype, .deleter = [mapping](void*) {}}));
}

}  // namespace

class ArrayInFile {
 public:
  ArrayInFile(std::shared_ptr<const InputFile> file, const PlacedArray& array)
      : file_(std::move(file)), array_(array), row_dim_(array.is_reversed ? -1 : 0) {}

  int64_t row_count() const { return array_.stored.shape()[row_dim_]; }

  Tensor rows(int64_t start, int64_t stop) const {
    // In Fortran's order a row is scattered, with an element in each column.
    const StoredArray part = array_.stored.resized(row_dim_, stop - start);
    const uint64_t entry = array_.is_reversed ? part.type().size : part.resized(0, 1).bytes();
    FileRuns runs(*file_, array_.offset + start * entry, (stop - start) * entry, row_count() * entry);
    return on_file("io::ArrayDataset", file_->path(), [&] { return array_.upright(part.read(runs)).contiguous(); });
  }

 private:
  std::shared_ptr<const InputFile> file_;
  PlacedArray array_;
  int row_dim_;
};

}  // namespace kiln::detail

namespace kiln::io {

ArrayDataset::ArrayDataset(const std::vector<std::string>& paths) {
  require(!paths.empty(), "io::ArrayDataset: needs at least one file");
  for (const std::string& path : paths) add(path, {});
}

ArrayDataset::ArrayDataset(const std::string& path, const std::vector<std::string>& names) { add(path, names); }

void ArrayDataset::add(const std::string& path, const std::vector<std::string>& names) {
  detail::on_file("io::ArrayDataset", path, [&] {
    const auto file = std::make_shared<detail::InputFile>(path);
    const auto found = detail::place_arrays(*file, names);
    for (const std::string& name :
         names.empty() ? std::vector{detail::only_name(found, "name those to take")} : names) {
      const detail::PlacedArray& array = found.at(name);
      require(!array.stored.shape().empty(), "the array ", detail::excerpt(name), " is a scalar, which has no rows");
      arrays_.push_back(std::make_shared<detail::ArrayInFile>(file, array));
      const int64_t count = arrays_.back()->row_count(), wanted = arrays_.front()->row_count();
      require(count == wanted, "the array ", detail::excerpt(name), " has ", count, " rows, but the first has ",
              wanted);
    }
  });
}

int64_t ArrayDataset::size() const { return arrays_.front()->row_count(); }

TensorList ArrayDataset::get(int64_t index) const {
  detail::checked_sample_index("io::ArrayDataset", index, size());
  TensorList sample = rows(index, index + 1);
  for (Tensor& tensor : sample) tensor = tensor[0];
  return sample;
}

TensorList ArrayDataset::rows(int64_t start, int64_t stop) const {
  require(start >= 0 && start <= stop && stop <= size(), "io::ArrayDataset: rows ", start, " to ", stop,
          " do not lie within its ", size());
  TensorList parts;
  for (const auto& array : arrays_) parts.push_back(array->rows(start, stop));
  return parts;
}

StateDict map_tensors(const std::string& path, const std::vector<std::string>& names) {
  return detail::on_file("io::map_tensors", path, [&] {
    detail::InputFile file(path);
    StateDict tensors;
    for (const auto& [name, array] : detail::place_arrays(file, names))
      tensors[name] = detail::map_array(file, name, array);
    return tensors;
  });
}

Tensor map_tensor(const std::string& path) {
  return detail::on_file("io::map_tensor", path, [&] {
    detail::InputFile file(path);
    const auto found = detail::place_arrays(file, {});
    const std::string name = detail::only_name(found, "io::map_tensors gives them by name");
    return detail::map_array(file, name, found.at(name));
  });
}

}  // namespace kiln::io
