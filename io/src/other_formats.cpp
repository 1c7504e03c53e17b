// The formats that kiln does not read or write, so that an error can say what a file seems to be.
#include <algorithm>
#include <array>
#include <filesystem>

#include "format.h"
#include "text.h"

namespace kiln::detail {
namespace {

// Each has a space before and after it.
constexpr std::string_view well_known =
    // arrays and models
    " .safetensors .npy .npz .idx .pt .pth .pt2 .pte .pkl .pickle .joblib .onnx .pb .tflite .keras .gguf .ggml .mlmodel"
    " .msgpack .h5 .hdf .hdf5 .nc .mat .mtx .fits .zarr .tfrecord .tfrecords"
    // tables
    " .csv .tsv .tab .arff .parquet .arrow .feather .orc .avro .xls .xlsx .xlsm .ods .db .sqlite .sqlite3 .sql .rds"
    " .rda .rdata .dta .sav"
    // text and documents
    " .txt .log .json .jsonl .ndjson .xml .yaml .yml .toml .ini .md .rst .tex .htm .html .dot .pdf .ps .eps .rtf .doc"
    " .docx .odt .ppt .pptx .ipynb .py .sh .js .cpp .cu"
    // images and meshes
    " .png .apng .jpg .jpeg .jp2 .jxl .gif .bmp .tif .tiff .webp .avif .heic .ico .svg .pbm .pgm .ppm .pnm .pfm .tga"
    " .exr .hdr .psd .dcm .nii .obj .ply .stl .glb .gltf"
    // sound and video
    " .wav .mp3 .flac .ogg .opus .aac .m4a .aiff .mid .midi .mp4 .mpg .mpeg .avi .mov .mkv .webm"
    // archives
    " .zip .gz .gzip .tgz .tar .bz2 .xz .zst .lz4 .7z .rar ";

// Files that are often passed by mistake.
constexpr std::array<Stranger, 25> strangers{{
    {"\x80", "a Python pickle that torch.save did not write; save a state_dict with that"},
    {"\x89HDF", "an HDF5 file"},
    {"PAR1", "a Parquet file"},
    {"\xD0\xCF\x11\xE0", "an Excel workbook, which can be saved as CSV"},
    {"\x1f\x8b", "gzipped twice"},
    {"BZh", "packed with bzip2"},
    {"\xFD\x37zXZ", "packed with xz"},
    {"\x28\xB5\x2F\xFD", "packed with zstd"},
    {"\x89PNG", "a PNG image"},
    {"\xFF\xD8\xFF", "a JPEG image"},
    {"version https://git-lfs", "a Git LFS pointer, whose content was not fetched", true},
    {"<!", "a web page, as a failed download leaves", true},
    {"<html", "a web page, as a failed download leaves", true},
    {"<?xml", "XML, such as SVG", true},
    {"[{", "JSON", true},
    {"<", "a web page, as a failed download leaves, or SVG"},
    {"GIF8", "GIF"},
    {"BM", "BMP"},
    {"II*", "TIFF"},
    {{"MM\0*", 4}, "TIFF"},
    {"WEBP", "WebP", false, 8},
    {"ftypavi", "AVIF", false, 4},
    {"ftyphei", "HEIC", false, 4},
    {"jP  ", "JPEG 2000", false, 4},
    {"%PDF", "PDF"},
}};

}  // namespace

const Stranger* stranger_of(std::string_view head) {
  const auto* found = std::ranges::find_if(strangers, [&](const Stranger& each) {
    return head.substr(std::min(each.offset, head.size())).starts_with(each.bytes);
  });
  return found == strangers.end() ? nullptr : found;
}

void refuse_other_extensions(const std::string& path, std::initializer_list<std::string_view> own) {
  const std::string name = lower_case(std::filesystem::path(path).filename().string());
  const std::string extension = name.substr(std::min(name.rfind('.'), name.size()));
  const bool is_known =
      extension.find(' ') == std::string::npos && well_known.find(' ' + extension + ' ') != std::string_view::npos;
  if (!is_known || std::ranges::find(own, extension) != own.end()) return;
  fail("the extension ", extension, " promises another format; end the name with one of ",
       list_of({own.begin(), own.end()}));
}

}  // namespace kiln::detail
