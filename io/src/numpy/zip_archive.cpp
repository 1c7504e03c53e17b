#include "zip_archive.h"

#include <tuple>

#include "kiln/kernel/require.h"

namespace kiln::detail {

ZipArchive::ZipArchive(Source file, int flags, const char* fault) : fault_(fault) {
  SourceHandle source =
      wrap(std::move(file), flags == ZIP_RDONLY ? ZIP_SOURCE_SUPPORTS_SEEKABLE : ZIP_SOURCE_SUPPORTS_WRITABLE);
  zip_error_t error{};
  archive_.reset(zip_open_from_source(source.get(), flags, &error));
  if (archive_) std::ignore = source.release();
  check(archive_ != nullptr, &error);
}

void ZipArchive::add(const std::string& name, Source content) {
  constexpr uint16_t first_of_january_1980 = 1U << 5 | 1U;  // a fixed date, so that equal content gives equal files
  constexpr uint32_t plain_file_mode = 0100644U << 16;
  SourceHandle source = wrap(std::move(content), ZIP_SOURCE_SUPPORTS_READABLE);
  const int64_t index = zip_file_add(get(), name.c_str(), source.get(), ZIP_FL_ENC_UTF_8);
  check(index >= 0);
  std::ignore = source.release();
  check(zip_set_file_compression(get(), index, ZIP_CM_STORE, 0) == 0 &&
        zip_file_set_dostime(get(), index, 0, first_of_january_1980, 0) == 0 &&
        zip_file_set_external_attributes(get(), index, 0, ZIP_OPSYS_UNIX, plain_file_mode) == 0);
}

void ZipArchive::close() {
  if (zip_close(get()) == 0) std::ignore = archive_.release();
  check(archive_ == nullptr);
}

void ZipArchive::check(bool succeeded, zip_error_t* error) const {
  if (thrown_) std::rethrow_exception(thrown_);
  if (succeeded) return;
  if (error == nullptr) error = zip_get_error(get());
  if (zip_error_code_zip(error) == ZIP_ER_MEMORY) throw std::bad_alloc();
  const std::string reason = zip_error_strerror(error);
  zip_error_fini(error);
  fail(fault_, reason);
}

int64_t ZipArchive::state_size(void* data, uint64_t size) {
  auto* status = static_cast<zip_stat_t*>(data);
  status->size = size;
  status->valid |= ZIP_STAT_SIZE;
  return sizeof(*status);
}

int64_t ZipArchive::seek(uint64_t& position, uint64_t size, void* data, uint64_t bytes) {
  const int64_t target = zip_source_seek_compute_offset(position, size, data, bytes, nullptr);
  if (target < 0) return -1;
  position = static_cast<uint64_t>(target);
  return 0;
}

zip_int64_t ZipArchive::call(void* callback, void* data, zip_uint64_t bytes, zip_source_cmd_t command) noexcept {
  const Callback& self = *static_cast<Callback*>(callback);
  if (command == ZIP_SOURCE_SUPPORTS) return self.commands;
  // A source that fails without throwing was asked for a place outside the file.
  const zip_error_t outside{ZIP_ER_EOF, 0, nullptr};
  if (command == ZIP_SOURCE_ERROR) return zip_error_to_data(&outside, data, bytes);
  try {
    return self.source(command, data, bytes);
  } catch (...) {
    *self.thrown = std::current_exception();
    return -1;
  }
}

ZipArchive::SourceHandle ZipArchive::wrap(Source source, int64_t commands) {
  callbacks_.push_back({std::move(source), commands, &thrown_});
  SourceHandle handle(zip_source_function_create(call, &callbacks_.back(), nullptr), zip_source_free);
  if (!handle) throw std::bad_alloc();
  return handle;
}

}  // namespace kiln::detail
