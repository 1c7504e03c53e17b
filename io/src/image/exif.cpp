// A camera's notes, by libexif.
#include "codecs.h"

#ifdef KILN_WITH_EXIF
#include <libexif/exif-data.h>

#include <memory>
#include <new>

namespace kiln::detail {

int exif_orientation(const std::string& exif) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> notes(exif_data_new(), exif_data_unref);
  if (notes == nullptr) throw std::bad_alloc();
  exif_data_unset_option(notes.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);  // or it would make up missing tags
  const std::string marked = std::string("Exif\0\0", 6) + exif;
  exif_data_load_data(notes.get(), reinterpret_cast<const unsigned char*>(marked.data()), marked.size());
  const ExifEntry* entry = exif_content_get_entry(notes->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->data == nullptr) return 1;

  const ExifByteOrder order = exif_data_get_byte_order(notes.get());
  uint32_t value = 1;
  if (entry->format == EXIF_FORMAT_SHORT && entry->size >= 2) value = exif_get_short(entry->data, order);
  if (entry->format == EXIF_FORMAT_LONG && entry->size >= 4) value = exif_get_long(entry->data, order);
  return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
}

}  // namespace kiln::detail

#else

namespace kiln::detail {

int exif_orientation(const std::string& /*exif*/) {
  fail_without("the file has a camera's notes, and the option apply_exif_orientation", "libexif", "libexif-dev");
}

}  // namespace kiln::detail

#endif
