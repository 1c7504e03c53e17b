# Installs the headers of the build in KILN_BUILD into WORK. They, and the code that must build against an install, may
# include only installed headers of kiln's; and each installed one in detail/ must be included by some of that.
cmake_minimum_required(VERSION 3.25)

file(REMOVE_RECURSE ${WORK})
execute_process(COMMAND ${CMAKE_COMMAND} -E env DESTDIR=${WORK}
  ${CMAKE_COMMAND} --install ${KILN_BUILD} --config "${CONFIG}" --component headers --prefix /
  OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
file(GLOB_RECURSE root ${WORK}/*/kiln.h)
if(NOT root MATCHES "^(.*)/kiln/kiln\\.h$")
  message(FATAL_ERROR "kiln/kiln.h was not installed")
endif()
set(root ${CMAKE_MATCH_1})

file(GLOB_RECURSE files ${root}/*)
foreach(folder python examples bench tests/compat)
  list(TRANSFORM folder PREPEND ${KILN_SOURCE}/)
  file(GLOB_RECURSE sources ${folder}/*.h ${folder}/*.cpp ${folder}/*.cuh ${folder}/*.cu)
  list(APPEND files ${sources})
endforeach()

set(advice "See kiln_installed_details in cmake/layers.cmake.")
file(GLOB unused RELATIVE ${root} ${root}/kiln/detail/*)
foreach(file IN LISTS files)
  file(STRINGS ${file} lines REGEX "^# *include [<\"]kiln/")
  foreach(line IN LISTS lines)
    string(REGEX MATCH "kiln/[^>\"]+" header "${line}")
    list(REMOVE_ITEM unused ${header})
    if(NOT EXISTS ${root}/${header})
      message(SEND_ERROR "${file} includes ${header}, which is not installed. ${advice}")
    endif()
  endforeach()
endforeach()
if(unused)
  message(SEND_ERROR "These are installed, but nothing that users build includes them: ${unused}. ${advice}")
endif()
file(REMOVE_RECURSE ${WORK})
