// What the fuzz targets share. libfuzzer.cpp drives them under libFuzzer, and mutations_test.cpp as an ordinary test.
#pragma once

#include <string>
#include <vector>

#include "io/formats.h"

namespace kiln::test::fuzz {

using Texts = std::vector<std::string>;

/// One of kiln's parsers, with the properties that hold for whatever it accepts.
struct Target {
  const char* name;
  /// Inputs that it accepts.
  Texts (*seeds)();
  /// Words that mean something to it, with a space between each.
  std::string_view dictionary;
  /// Whether the input was accepted. Any exception is a finding.
  bool (*run)(const std::string& input);

  Texts words() const;
};

extern const Target safetensors_target, npy_target, npz_target, idx_target, table_target, checkpoint_target,
    settings_target, torch_target, image_target;
inline const std::vector<const Target*> targets{&safetensors_target, &npy_target,   &npz_target,
                                                &idx_target,         &table_target, &checkpoint_target,
                                                &settings_target,    &torch_target, &image_target};

/// This process's folder, in memory where there is /dev/shm.
const Folder& scratch();

/// The parts of `text` between separators, empty ones too.
Texts split(std::string_view text, char separator);

/// Throws unless `property` holds.
void check(bool holds, const std::string& property);
/// Throws unless both have the same names, and the same bits under each.
void check_same(const StateDict& actual, const StateDict& wanted);

/// Whether `load` accepts the file. A refusal must be a readable Error that names it, and not for lack of memory.
bool accepts(const std::string& path, const std::function<void()>& load);

}  // namespace kiln::test::fuzz
