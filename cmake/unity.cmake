# A quick build compiles several files as one, where there is a Python to choose them.
if(KILN_QUICK_BUILD)
  find_program(KILN_UNITY_PYTHON python3)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/scripts/unity.py)
endif()

# Replaces the files in the list `variable` by fewer that include them. `name` tells the target from others.
function(kiln_join_sources variable name)
  if(KILN_QUICK_BUILD AND KILN_UNITY_PYTHON AND ${variable})
    execute_process(
      COMMAND ${KILN_UNITY_PYTHON} -B ${PROJECT_SOURCE_DIR}/scripts/unity.py ${PROJECT_BINARY_DIR}/joined/${name}/Unity
        ${${variable}}
      WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} OUTPUT_VARIABLE ${variable} COMMAND_ERROR_IS_FATAL ANY)
  endif()
  return(PROPAGATE ${variable})
endfunction()
