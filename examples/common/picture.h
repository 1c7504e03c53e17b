#pragma once

#include <kiln/tensor.h>

#include <string>

namespace example {

/// Writes a u8 tensor [height, width] as a grey PNG picture.
void save_png(const std::string& path, const kiln::Tensor& pixels);

}  // namespace example
