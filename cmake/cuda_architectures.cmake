# Chooses what nvcc compiles for. `gpus` are the compute capabilities of this machine's, `listing` is what
# `nvcc --list-gpu-code` prints, and `cpu` is KILN_CPU. N-real is machine code, and N-virtual is PTX, which the driver
# compiles for any GPU from N on when a kernel is first used. N alone is both.
function(kiln_choose_architectures result gpus listing cpu)
  set(chosen "")
  if(NOT gpus OR cpu STREQUAL "portable")
    set(chosen 75-real 80-real 90) # 8.0 serves all of 8.x, and the PTX of 9.0 whatever is newer
  endif()

  string(REGEX MATCHALL "[0-9]+" known "${listing}")
  list(SORT known COMPARE NATURAL)
  foreach(gpu IN LISTS gpus)
    set(newest ${gpu})
    foreach(code IN LISTS known)
      if(code LESS_EQUAL gpu)
        set(newest ${code})
      endif()
    endforeach()
    if(newest EQUAL gpu)
      set(wanted ${gpu}-real)
    else()
      set(wanted ${newest}-virtual)
      message(NOTICE "kiln: this nvcc does not know the GPU's architecture, sm_${gpu}, so the build has PTX for "
        "sm_${newest}. The driver compiles it on first use, which is slow once. A newer CUDA Toolkit avoids that.")
    endif()
    if(NOT newest IN_LIST chosen)
      list(APPEND chosen ${wanted})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES chosen)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()
