#include "extensions.h"

#include <algorithm>
#include <filesystem>

#include "kiln/kernel/require.h"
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

}  // namespace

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
