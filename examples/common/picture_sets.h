#pragma once

#include <kiln/io/image_folder.h>

#include <string>

namespace example {

/// Pictures to learn from, and others to measure with, which have the same classes.
struct PictureSets {
  kiln::io::ImageFolder training, held_out;
  kiln::Tensor listing;  ///< The bytes of their names and sizes, by which a resumed run knows its data.
};

/// From the subfolders "train" and "val" where `folder` has those, and else with a fifth of each class held out. It
/// prints the files that it cannot read, and leaves them out.
PictureSets find_picture_sets(const std::string& folder);

/// Each picture's label.
kiln::Tensor labels_of(const kiln::io::ImageFolder& pictures);

}  // namespace example
