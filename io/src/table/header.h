#pragma once

#include <span>
#include <vector>

#include "records.h"

/// Whether a table's first row holds names, where no text stands above its numbers to say so.
namespace kiln::detail::csv {

enum class FirstRow { values, names, unsure };

/// For a first row with numbers in the columns `numbered`. `has_name` tells that it also has text above numbers.
FirstRow judge_numbers(const Record& first, std::span<const Record> below, const std::vector<size_t>& numbered,
                       bool has_name);

/// For a first row that has text only in columns of text.
FirstRow judge_texts(const Record& first, std::span<const Record> below);

}  // namespace kiln::detail::csv
