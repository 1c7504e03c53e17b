# shellcheck shell=bash disable=SC2154
# Part of ./dev: downloads the weights that train_images starts from (huggingface.co/timm/resnet18.a1_in1k, Apache 2.0).

resnet18_url=${HF_ENDPOINT:-https://huggingface.co}/timm/resnet18.a1_in1k/resolve/491b427b45c94c7fb0e78b5474cc919aff584bbf/model.safetensors
resnet18_checksum=80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612
resnet18_file=$root/build/data/resnet18.a1_in1k.safetensors

# The file gets its name only once it is checked.
download_resnet18() {
  local part=$resnet18_file.part checksum
  install_packages curl:curl ca-certificates || has curl ||
    die "curl is needed to download ResNet-18; or pass a file of its weights with --weights"
  mkdir -p "${part%/*}"
  say "downloading $resnet18_url"
  curl --fail --location --silent --show-error --retry 2 --connect-timeout 20 --output "$part" "$resnet18_url" ||
    die "could not download $resnet18_url: pass a file of ResNet-18's weights with --weights, or set HF_ENDPOINT"
  checksum=$(sha256sum <"$part")
  if [[ ${checksum%% *} != "$resnet18_checksum" ]]; then
    rm -f "$part"
    die "$resnet18_url is damaged or another file: its SHA-256 is ${checksum%% *}, not $resnet18_checksum"
  fi
  mv "$part" "$resnet18_file"
}

# run_train_images [flags]
run_train_images() {
  local flag
  for flag; do
    case $flag in -h | --help | --resume | --weights | --weights=*) run_example train_images "$@" ;; esac
  done
  [[ -f $resnet18_file ]] || download_resnet18
  run_example train_images --weights "$resnet18_file" "$@"
}
