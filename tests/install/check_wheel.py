"""Fails if the wheel that is named holds a stray file, lacks one, or looks for libraries where it was built."""

import re
import subprocess
import sys
import tempfile
import zipfile

REQUIRED = [
    r"kiln/__init__\.py",
    r"kiln/_ops/functions\.py",
    r"kiln/py\.typed",
    r"kiln/_kiln\.[\w-]+\.so",
    r"kiln/lib/libkiln\.so\.[\d.]+",
]
ALLOWED = [
    *REQUIRED,
    r"kiln/[\w/]+\.pyi?",
    r"kiln/include/kiln/[\w/]+\.(h|cuh)",  # with the CMake package, to build custom ops against
    r"kiln/lib/cmake/kiln/[\w-]+\.cmake",
    r"kiln/lib/kiln\.libs/lib(zip|png16|jpeg|exif|isal)\.so\.\d+",
    r"kiln/share/doc/kiln/LICENSE",
    r"kiln-[\d.]+\.dist-info/.+",
]


def faults_of_binary(path: str) -> list[str]:
    faults = []
    headers = subprocess.check_output(["objdump", "--private-headers", path], text=True)
    for folders in re.findall(r"R(?:UN)?PATH +(.*)", headers):
        if "libcublas" not in headers and not all(folder.startswith("$ORIGIN") for folder in folders.split(":")):
            faults.append(f"looks for libraries in {folders}")
    return faults


def main(path: str) -> None:
    with zipfile.ZipFile(path) as wheel, tempfile.TemporaryDirectory() as folder:
        names = [name for name in wheel.namelist() if not name.endswith("/")]
        faults = [f"{name} is stray" for name in names if not re.fullmatch("|".join(ALLOWED), name)]
        for pattern in REQUIRED:
            if (count := sum(bool(re.fullmatch(pattern, name)) for name in names)) != 1:
                faults.append(f"{count} files match {pattern}, not one")
        for name in names:
            if ".so" in name:
                faults += [f"{name} {fault}" for fault in faults_of_binary(wheel.extract(name, folder))]
    if faults:
        sys.exit("\n".join(faults))
    print(f"{path}: {len(names)} files, all as expected")


if __name__ == "__main__":
    main(sys.argv[1])
