#include <bit>

#include "kiln/half.h"
#include "simulator/launch.h"

namespace simulator {

uint16_t float_to_half(float value) { return kiln::Half(value).bits; }
float half_to_float(uint16_t bits) { return std::bit_cast<kiln::Half>(bits); }
uint16_t float_to_bfloat16(float value) { return kiln::BFloat16(value).bits; }
float bfloat16_to_float(uint16_t bits) { return std::bit_cast<kiln::BFloat16>(bits); }

}  // namespace simulator
