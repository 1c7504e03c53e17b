#include "picture_sets.h"

#include <kiln/ops/factory.h>

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <utility>

namespace example {
namespace {

using kiln::io::ImageFolder;

ImageFolder readable_pictures(ImageFolder pictures) {
  if (!pictures.passed_over.empty()) {
    std::cout << "passed over " << pictures.passed_over.size() << " files that are no class's pictures, such as "
              << pictures.passed_over.front() << '\n';
  }
  for (const std::string& error : pictures.drop_unreadable()) std::cerr << "left out: " << error << '\n';
  return pictures;
}

/// Moves every fifth picture of each class, from the second on, to the folder that it returns.
ImageFolder hold_out_a_fifth(ImageFolder& training) {
  const std::vector<ImageFolder::Sample> all = std::exchange(training.samples, {});
  ImageFolder held_out = training;
  std::vector<int64_t> seen(training.classes.size());
  for (const ImageFolder::Sample& sample : all)
    (seen[sample.label]++ % 5 == 1 ? held_out : training).samples.push_back(sample);
  return held_out;
}

}  // namespace

PictureSets find_picture_sets(const std::string& folder) {
  const std::filesystem::path root = std::filesystem::absolute(folder);
  const std::vector<std::string> held_out_names{"val", "valid", "validation", "test"};
  ImageFolder whole(root);
  const auto held_out_name = std::ranges::find_first_of(held_out_names, whole.classes);
  const bool is_split = std::ranges::count(whole.classes, "train") == 1 &&
                        (whole.classes.size() == 1 || held_out_name != held_out_names.end());

  ImageFolder training = readable_pictures(is_split ? ImageFolder(root / "train") : std::move(whole));
  ImageFolder held_out = is_split && held_out_name != held_out_names.end()
                             ? readable_pictures(ImageFolder(root / *held_out_name, {.classes = training.classes}))
                             : hold_out_a_fifth(training);
  if (training.classes.size() < 2)
    throw kiln::Error(folder + " has pictures of one class only, " + training.classes[0]);
  if (training.size() < 2 || held_out.size() < 1) {
    throw kiln::Error(folder + " has too few pictures that can be read: " + std::to_string(training.size()) +
                      " to train on, and " + std::to_string(held_out.size()) + " to hold out");
  }

  std::string listing;
  for (const ImageFolder::Sample& sample : training.samples)
    listing += sample.path.substr((root / "").string().size()) + ' ' +
               std::to_string(std::filesystem::file_size(sample.path)) + '\n';
  return {std::move(training), std::move(held_out), kiln::tensor(std::vector<uint8_t>(listing.begin(), listing.end()))};
}

kiln::Tensor labels_of(const ImageFolder& pictures) {
  std::vector<int64_t> labels;
  labels.reserve(pictures.samples.size());
  for (const ImageFolder::Sample& sample : pictures.samples) labels.push_back(sample.label);
  return kiln::tensor(labels);
}

}  // namespace example
