# The Python package, which the target kiln_python puts together in <build>/python/kiln.
# This folder also builds on its own: against the library that KILN_LIBRARY names, or else an installed kiln.
cmake_minimum_required(VERSION 3.25...4.1)

if(NOT TARGET kiln::kiln)
  project(kiln_python LANGUAGES CXX)
  set(KILN_LIBRARY "" CACHE FILEPATH "A libkiln.so that was built from this source tree")
  if(KILN_LIBRARY)
    file(GLOB headers ${PROJECT_SOURCE_DIR}/../include ${PROJECT_SOURCE_DIR}/../*/include)
    add_library(kiln::kiln SHARED IMPORTED)
    set_target_properties(kiln::kiln PROPERTIES
      IMPORTED_LOCATION ${KILN_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES "${headers}")
  else()
    find_package(kiln CONFIG REQUIRED)
  endif()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 2.12 CONFIG REQUIRED HINTS ${pybind11_hint})

include(../third_party/dlpack.cmake)
kiln_find_dlpack(FETCH)

set(package ${PROJECT_BINARY_DIR}/python/kiln)

# The ops, layers and optimizers are written from the public headers.
set(generated_source ${CMAKE_CURRENT_BINARY_DIR}/generated.cpp)
set(generated _kiln_generated.pyi _ops/functions.py _ops/methods.py nn/_generated.py nn/init.py optim/_generated.py)
list(TRANSFORM generated PREPEND ${package}/ OUTPUT_VARIABLE generated_scripts)
file(GLOB generator_inputs CONFIGURE_DEPENDS ../scripts/*.py kiln/_tensor.py kiln/_ops/*.py kiln/nn/*.py
  ../*/include/kiln/*.h ../io/include/kiln/io/*.h ../ops/include/kiln/ops/*.h
  ../nn/include/kiln/nn/*.h ../nn/include/kiln/optim/*.h)
add_custom_command(OUTPUT ${generated_source} ${generated_scripts} DEPENDS ${generator_inputs}
  COMMAND Python::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/../scripts/python_bindings.py ${package} ${generated_source})

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
Python_add_library(kiln_python MODULE WITH_SOABI ${sources} ${generated_source})
target_include_directories(kiln_python PRIVATE src)
target_link_libraries(kiln_python PRIVATE kiln::kiln kiln_dlpack pybind11::headers $<TARGET_NAME_IF_EXISTS:kiln_warnings>)
target_compile_features(kiln_python PRIVATE cxx_std_20)
# It is glue, and pybind11 is slow to optimise.
target_compile_options(kiln_python PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O$<IF:$<BOOL:${KILN_QUICK_BUILD}>,0,1>>)
if(KILN_QUICK_BUILD) # As one file, which instantiates pybind11 once.
  set_target_properties(kiln_python PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
else()
  target_precompile_headers(kiln_python PRIVATE <pybind11/pybind11.h>)
endif()
set_target_properties(kiln_python PROPERTIES
  OUTPUT_NAME _kiln LIBRARY_OUTPUT_DIRECTORY $<1:${package}> CXX_VISIBILITY_PRESET hidden)

file(GLOB_RECURSE scripts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kiln kiln/*.py kiln/*.pyi kiln/py.typed)
foreach(script IN LISTS scripts)
  add_custom_command(OUTPUT ${package}/${script} DEPENDS kiln/${script}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/kiln/${script} ${package}/${script})
endforeach()
list(TRANSFORM scripts PREPEND ${package}/)
add_custom_target(kiln_python_scripts DEPENDS ${scripts} ${generated_scripts})
add_dependencies(kiln_python kiln_python_scripts)

if(SKBUILD) # In a wheel, the package's folder is also the prefix of kiln's own install.
  get_target_property(soversion kiln SOVERSION)
  set_target_properties(kiln PROPERTIES VERSION ${soversion}) # a wheel would turn each link into a copy
  set_target_properties(kiln_python PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
  install(TARGETS kiln_python DESTINATION .)
  foreach(script IN LISTS generated)
    cmake_path(GET script PARENT_PATH folder)
    install(FILES ${package}/${script} DESTINATION ./${folder})
  endforeach()
endif()
