#pragma once

#include <map>
#include <string>

#include "kiln/io.h"
#include "pickle.h"

/// What a pickle of torch.save holds, by dotted names. Containers give their keys or their indices to those names.
namespace kiln::detail::pickle {

/// The name of the class or function that made a value; empty if none did.
std::string_view maker_of(const Value& value);
/// An argument of the call that made a value, or a part of a persistent one's description; None if there are fewer.
const Value& argument(const Value& value, size_t index);

/// The tensors that the options choose: for each, the call that would make it from a storage. An error if the options
/// also choose an object that is neither a tensor nor plain data.
std::map<std::string, const Value*> tensor_entries(const Reader& reader, const Value& root,
                                                   const io::LoadOptions& options);

/// The arguments from which such a call would make it.
const Value* tensor_arguments(const Value& tensor);

/// The numbers, texts and the like that stand beside the tensors, as text.
io::Metadata plain_entries(const Value& root);

}  // namespace kiln::detail::pickle
