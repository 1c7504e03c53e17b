#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "kiln/detail/op_attrs.h"
#include "kiln/detail/runtime_compile.h"
#include "kiln/kernel/elementwise.h"

/// The parts of the elementwise ops that generated code is made of, and that `compile` fuses.
namespace kiln::detail {

using LoopFunction = std::function<void(const ElementwiseLoop&)>;

/// A functor as text, and as the function that runs a loop through it on the CPU.
struct DefinedFunctor {
  FunctorText text;
  LoopFunction run;
};

/// For an op that has a functor.
DefinedFunctor defined_functor(const Op& op);
/// That of copies, casts and fills.
DefinedFunctor identity_functor();

/// The operands of a functor's call that are numbers, as its kernels take them.
Numbers numbers_of(const Call& call, Domain domain);

/// Dropout on the CPU of `count` elements of a floating dtype. They are those at every `stride`-th place of their
/// tensor, from `first` on. `base` is the draw's, or null. `to` is `from` or apart from it.
void drop_on_cpu(DType dtype, void* to, const void* from, int64_t first, int64_t stride, int64_t count,
                 const DropoutAttrs& attrs, const int64_t* base);

/// The text of kiln's device headers, under the names by which they are included. cmake/embed.cmake lists them.
std::span<const rtc::Header> device_headers();

/// The type of this dtype's elements, as generated code spells it.
const char* type_in_source(DType dtype);

/// Defines `struct name` with the functor's `apply`, for a source that has included <kiln/kernel/math.h> and is using
/// namespace kiln. `name` is an identifier of the caller's choice: no text of an op but its functor is ever compiled.
std::string functor_definition(std::string_view name, const FunctorText& functor);

/// How many elements of this floating dtype a thread of the flat and the rows kernel takes.
constexpr int packed_width(DType dtype) { return static_cast<int>(16 / size_of(dtype)); }

/// The kernel "elementwise_general" for operands that are taken as `dtype`; for a floating one, "elementwise_flat"
/// and "elementwise_rows" too. All that a call may need is in one source, since in a trace alignment is not yet known.
rtc::Source elementwise_source(const FunctorText& functor, DType dtype);

}  // namespace kiln::detail
