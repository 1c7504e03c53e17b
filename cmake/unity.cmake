# A quick build compiles several files as one, where there is a Python to choose them.
if(KILN_QUICK_BUILD)
  find_program(KILN_UNITY_PYTHON python3)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/scripts/unity.py)
endif()

# Replaces the files in the list `variable` by fewer that include them, apart from those with the property
# SKIP_UNITY_BUILD_INCLUSION. `name` tells the target from others.
function(kiln_join_sources variable name)
  if(NOT KILN_QUICK_BUILD OR NOT KILN_UNITY_PYTHON)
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
