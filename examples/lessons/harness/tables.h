#pragma once

#include <map>
#include <string>
#include <vector>

#include "harness/lesson.h"
#include "harness/step.h"

namespace lesson {

/// What is wrong with each step that has failed.
using Failures = std::map<const Step*, std::string>;

/// Counts or times the table's steps and prints it, unless it has none. Adds the steps that fail now to `failures`.
/// Gives those that have a row.
std::vector<const Step*> print_table(const Lesson& lesson, const Table& table, Failures& failures);

/// Runs steps once on the simulator's call of each table: those of these names, or else all. The simulator prints a
/// line of counts for each, with tabs between them; on a GPU a profiler can do the counting.
void run_once(const Lesson& lesson, const std::vector<std::string>& names);

}  // namespace lesson
