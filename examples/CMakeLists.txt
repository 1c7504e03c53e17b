# One program for each NAME.cpp here, with common/ as their shared code, and one for each folder that is a project.
# Their time is spent in the library, and optimising CLI11 fully would take longer than a short run does.
add_compile_options($<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O$<IF:$<BOOL:${KILN_QUICK_BUILD}>,0,1>>)

file(GLOB common_sources CONFIGURE_DEPENDS common/*.cpp)
kiln_join_sources(common_sources examples)
add_library(kiln_examples_common STATIC ${common_sources})
target_include_directories(kiln_examples_common PUBLIC .)
target_link_libraries(kiln_examples_common PUBLIC kiln::kiln CLI11::CLI11 kiln_warnings)
kiln_share_kiln_h(kiln_examples_common)

file(GLOB programs CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS programs)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE kiln_examples_common)
  kiln_share_kiln_h(${name})
endforeach()
target_link_libraries(train PRIVATE kiln::distributed)

set(kiln_WITH_CUDA ${kiln_with_cuda}) # as the installed package does
file(GLOB projects CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
foreach(project IN LISTS projects)
  cmake_path(GET project PARENT_PATH name)
  add_subdirectory(${name})
  get_directory_property(targets DIRECTORY ${name} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    target_link_libraries(${target} PRIVATE kiln_warnings)
  endforeach()
endforeach()

include(lessons/lessons.cmake)
