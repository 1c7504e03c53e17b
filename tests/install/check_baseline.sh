#!/usr/bin/env bash
# Fails if a portable x86-64 library, unstripped, has an AVX instruction outside the functions that are picked at run time.
set -euo pipefail

objdump --disassemble --no-show-raw-insn "$1" | awk '
  /^[0-9a-f]+ </ { name = $2 }
  $2 ~ /^v/ && name ~ /with_avx/ { picked[name] }
  $2 ~ /^v/ && name !~ /with_avx/ && !(name in stray) { stray[name]; print "AVX in " name; failed = 1 }
  END {
    for (name in picked) ++count
    print count + 0 " functions are picked at run time"
    exit failed || count == 0
  }'
