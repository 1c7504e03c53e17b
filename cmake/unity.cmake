# A quick build, or a checkout's release build, compiles several files as one, where there is a Python to choose them.
function(kiln_check_unity_python is_good python)
  execute_process(COMMAND ${python} -c "import sys; sys.exit(sys.version_info < (3, 9))" RESULT_VARIABLE status
    OUTPUT_QUIET ERROR_QUIET)
  if(NOT status EQUAL 0)
    set(${is_good} FALSE PARENT_SCOPE)
  endif()
endfunction()
set(kiln_joins FALSE)
if(KILN_QUICK_BUILD OR (PROJECT_IS_TOP_LEVEL AND CMAKE_BUILD_TYPE STREQUAL "Release"))
  find_program(KILN_UNITY_PYTHON python3 VALIDATOR kiln_check_unity_python)
  set(kiln_joins ${KILN_UNITY_PYTHON})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/scripts/unity.py)
endif()

# Replaces the files in the list `variable` by fewer that include them, apart from those with the property
# SKIP_UNITY_BUILD_INCLUSION. `name` tells the target from others.
function(kiln_join_sources variable name)
  if(NOT kiln_joins)
    return()
  endif()
  set(alone "")
  set(others "")
  foreach(source IN LISTS ${variable})
    get_source_file_property(is_alone ${source} SKIP_UNITY_BUILD_INCLUSION)
    if(is_alone)
      list(APPEND alone ${source})
    else()
      list(APPEND others ${source})
    endif()
  endforeach()
  execute_process(
    COMMAND ${KILN_UNITY_PYTHON} -B ${PROJECT_SOURCE_DIR}/scripts/unity.py ${PROJECT_BINARY_DIR}/joined/${name}/Unity ${others}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} OUTPUT_VARIABLE joined COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${joined} ${alone} PARENT_SCOPE)
endfunction()
