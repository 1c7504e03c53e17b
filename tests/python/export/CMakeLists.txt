# export_examples has the models that the example programs define in their own files, cut out of those files.

# Writes `name`.inc with the declarations of examples/`name`.cpp that begin with the given words.
function(kiln_excerpt_example name)
  set(source ${PROJECT_SOURCE_DIR}/examples/${name}.cpp)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} whole)
  set(text "")
  foreach(start IN LISTS ARGN)
    if(NOT whole MATCHES "\n(${start}[^\n]*\n(( [^\n]*\n+)+}[^\n]*\n)?)")
      message(SEND_ERROR "${source} has no declaration that begins with \"${start}\"")
    endif()
    string(APPEND text "${CMAKE_MATCH_1}")
  endforeach()
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "@text@" @ONLY)
endfunction()

kiln_excerpt_example(pinn "constexpr double frequency" "struct Motion ")
kiln_excerpt_example(train_lstm "struct Series " "struct Forecaster ")
kiln_excerpt_example(train_diffusion "constexpr int64_t classes" "nn::Sequential norm_and_conv" "struct Block " "struct UNet ")

add_executable(export_examples export_examples.cpp)
target_include_directories(export_examples PRIVATE ${CMAKE_CURRENT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(export_examples PRIVATE kiln::kiln kiln_warnings)
kiln_share_kiln_h(export_examples)
