#pragma once

#include <kiln/tensor.h>

#include <exception>
#include <filesystem>
#include <iostream>
#include <string>
#include <type_traits>
#include <vector>

namespace example {

/// Makes a folder, and checks that it can be written. Call it before training, so that a wrong path costs no time.
std::filesystem::path output_folder(const std::string& path);

/// An error if one of the files exists. It names --overwrite, and `other_ways` to go on.
void refuse_to_replace(const std::vector<std::filesystem::path>& files, const std::string& other_ways);
/// Those of a program that can resume.
inline constexpr const char* resume_or_move =
    "--resume to go on with that run, or --out DIR to start one in another folder";

/// A hash of a tensor's bytes, by which a resumed run knows its data.
std::string digest(const kiln::Tensor& data);

/// Returns `loss`; an error if training has diverged.
double finite_loss(double loss);

/// Runs a program's body, and gives its exit status: the body's result, if it has one, or 1, after one line on stderr,
/// if it throws.
template <class Body>
int exit_status(const Body& body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return 0;
    } else {
      return body();
    }
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}

}  // namespace example
