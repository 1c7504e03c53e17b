#include "kiln/io/image_folder.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "kiln/kernel/parallel.h"
#include "kiln/ops/factory.h"
#include "src/file_errors.h"
#include "src/image/codecs.h"
#include "src/text.h"

namespace kiln::io {
namespace {

namespace fs = std::filesystem;

constexpr const char* image_folder_name = "io::ImageFolder";

// Pictures in the later formats are samples too: to fail on them is better than to lose a part of the data unseen.
constexpr std::array<std::string_view, 14> picture_extensions{".png",  ".jpg",  ".jpeg", ".jpe", ".jfif",
                                                              ".bmp",  ".ppm",  ".pgm",  ".tif", ".tiff",
                                                              ".webp", ".heic", ".heif", ".avif"};

// What systems and tools leave in folders, beside the names that start with a dot.
constexpr std::array<std::string_view, 8> system_entries{
    "__macosx",   "@eadir",      "$recycle.bin", "system volume information",
    "lost+found", "__pycache__", "thumbs.db",    "desktop.ini"};

bool is_hidden_entry(const fs::directory_entry& entry) {
  const std::string name = detail::lower_case(entry.path().filename().string());
  return name.starts_with('.') || std::ranges::find(system_entries, name) != system_entries.end();
}

bool has_picture_extension(const fs::path& path) {
  const std::string extension = detail::lower_case(path.extension().string());
  return std::ranges::find(picture_extensions, extension) != picture_extensions.end();
}

bool is_folder_entry(const fs::directory_entry& entry) {
  std::error_code broken_link;
  return entry.is_directory(broken_link);
}

std::vector<fs::directory_entry> visible_entries(const fs::path& folder) {
  std::vector<fs::directory_entry> entries(fs::directory_iterator(folder), fs::directory_iterator{});
  std::erase_if(entries, is_hidden_entry);
  std::sort(entries.begin(), entries.end());
  return entries;
}

/// Follows links, but not one back into the folders that it is `inside`.
void list_files(const fs::path& folder, std::vector<fs::path> inside, std::vector<std::string>& pictures,
                std::vector<std::string>& others) {
  const fs::path real = fs::canonical(folder);
  if (std::ranges::find(inside, real) != inside.end()) return;
  inside.push_back(real);
  for (const fs::directory_entry& entry : visible_entries(folder)) {
    if (is_folder_entry(entry)) {
      list_files(entry.path(), inside, pictures, others);
    } else {
      (has_picture_extension(entry.path()) ? pictures : others).push_back(entry.path().string());
    }
  }
}

void list_classes(const std::string& root, ImageFolder& folder) {
  for (const fs::directory_entry& entry : visible_entries(root)) {
    std::vector<std::string> pictures;
    if (is_folder_entry(entry)) {
      list_files(entry.path(), {fs::canonical(root)}, pictures, folder.passed_over);
    } else {
      folder.passed_over.push_back(entry.path().string());
    }
    if (pictures.empty()) continue;
    const std::string name = entry.path().filename().string();
    const bool is_given = !folder.options.classes.empty();
    const int64_t label =
        is_given ? std::ranges::find(folder.classes, name) - folder.classes.begin() : std::ssize(folder.classes);
    if (!is_given) folder.classes.push_back(name);
    if (label == std::ssize(folder.classes))
      fail("the subfolder ", detail::excerpt(name), " is none of the classes ", detail::list_of(folder.classes));
    for (std::string& path : pictures) folder.samples.push_back({std::move(path), label});
  }
}

}  // namespace

ImageFolder::ImageFolder(const std::string& root, const ImageFolderOptions& given)
    : options(given), classes(given.classes) {
  detail::on_file(image_folder_name, root, [&] {
    detail::channels_of_mode(options.mode);
    if (options.size) detail::require_picture_size(*options.size);
    try {
      list_classes(root, *this);
    } catch (const fs::filesystem_error& error) {
      const bool is_root = error.path1().empty() || error.path1() == root;
      fail("cannot read the folder", is_root ? "" : detail::concat(' ', error.path1()), ": ", error.code().message());
    }
    require(!samples.empty(), "no subfolder holds a picture. Put each class's PNG and JPEG files in a subfolder of ",
            "its own, as in cats/1.jpg and dogs/1.jpg");
  });
}

TensorList ImageFolder::get(int64_t index) const {
  const Sample& sample = samples[detail::checked_sample_index(image_folder_name, index, size())];
  // A JPEG picture shrinks cheaply as it is decoded. With twice the pixels left along each side, that hardly shows.
  const int64_t least_side = options.size ? 2 * std::max(options.size->height, options.size->width) : 0;
  Tensor image = detail::load_image_as(image_folder_name, sample.path, {.mode = options.mode}, least_side);
  detail::on_file(image_folder_name, sample.path, [&] {
    if (options.size) image = resize_and_crop(image, *options.size);
    if (options.transform) image = options.transform(image);
  });
  return {image, full({}, sample.label)};
}

std::string ImageFolder::describe(int64_t index) const {
  return '"' + samples[detail::checked_sample_index(image_folder_name, index, size())].path + '"';
}

std::vector<std::string> ImageFolder::drop_unreadable() {
  detail::forbid_in_trace("ImageFolder::drop_unreadable");
  std::vector<std::string> errors(samples.size());
  parallel_for(size(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      try {
        detail::load_image_as(image_folder_name, samples[i].path, {.mode = "gray"}, 1);
      } catch (const OutOfMemory&) {
        throw;
      } catch (const Error& error) {
        errors[i] = error.what();
      }
    }
  });
  std::vector<Sample> readable;
  for (size_t i = 0; i < samples.size(); ++i) {
    if (errors[i].empty()) readable.push_back(samples[i]);
  }
  samples = std::move(readable);
  std::erase(errors, "");
  return errors;
}

}  // namespace kiln::io
