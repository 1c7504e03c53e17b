#include "process.h"

#include <kiln/error.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <string_view>
#include <system_error>

namespace bench {
namespace {

using kiln::Error;

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

File temporary_file(const std::string& text) {
  File file(std::tmpfile());
  if (file == nullptr || std::fputs(text.c_str(), file.get()) < 0 || std::fseek(file.get(), 0, SEEK_SET) != 0) {
    throw Error("cannot write a temporary file");
  }
  return file;
}

std::vector<char*> null_terminated(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  std::ranges::transform(texts, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

void inherit_the_rest(std::vector<std::string>& variables) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view own = *entry, name = own.substr(0, own.find('=') + 1);
    const auto sets_it = [&](const std::string& variable) { return variable.starts_with(name); };
    if (std::ranges::none_of(variables, sets_it)) variables.emplace_back(own);
  }
}

}  // namespace

Outcome run_process(std::vector<std::string> command, const std::string& input, std::vector<std::string> variables) {
  const File in = temporary_file(input), out = temporary_file("");
  inherit_the_rest(variables);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(in.get()), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(out.get()), STDOUT_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, command[0].c_str(), &actions, nullptr, null_terminated(command).data(),
                                 null_terminated(variables).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw Error("cannot run " + command[0] + ": " + std::generic_category().message(error));

  Outcome outcome;
  int status = 0;
  outcome.status = waitpid(child, &status, 0) >= 0 && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  if (std::fseek(out.get(), 0, SEEK_SET) != 0) throw Error("cannot read what " + command[0] + " printed");
  for (int next = std::fgetc(out.get()); next != EOF; next = std::fgetc(out.get())) {
    outcome.printed += static_cast<char>(next);
  }
  return outcome;
}

}  // namespace bench
