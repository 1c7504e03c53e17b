string(REPLACE " Multi-Config" "" generator "${CMAKE_GENERATOR}")
set(settings "set(WITH_KERNEL ${kiln_with_cuda} CACHE BOOL \"\")\n")
foreach(name CMAKE_MAKE_PROGRAM CMAKE_CXX_COMPILER CMAKE_CXX_FLAGS CMAKE_CUDA_COMPILER CMAKE_CUDA_HOST_COMPILER)
  if(${name})
    string(APPEND settings "set(${name} [[${${name}}]] CACHE STRING \"\")\n")
  endif()
endforeach()
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/settings.cmake "${settings}")

add_test(NAME install.architectures COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/architectures.cmake)

add_test(NAME install.headers COMMAND ${CMAKE_COMMAND}
  -DKILN_SOURCE=${PROJECT_SOURCE_DIR} -DKILN_BUILD=${PROJECT_BINARY_DIR} -DCONFIG=$<CONFIG>
  -DWORK=${CMAKE_CURRENT_BINARY_DIR}/headers
  -P ${CMAKE_CURRENT_SOURCE_DIR}/headers.cmake)

add_test(NAME install.moved COMMAND ${CMAKE_COMMAND}
  -DKILN_SOURCE=${PROJECT_SOURCE_DIR} -DKILN_BUILD=${PROJECT_BINARY_DIR} -DCONFIG=$<CONFIG>
  -DSETTINGS=${CMAKE_CURRENT_BINARY_DIR}/settings.cmake -DWORK=${CMAKE_CURRENT_BINARY_DIR}/work
  -DNVCC=$<$<BOOL:${kiln_with_cuda}>:${CMAKE_CUDA_COMPILER}>
  -P ${CMAKE_CURRENT_SOURCE_DIR}/moved_install.cmake)

add_test(NAME install.subproject COMMAND ${CMAKE_COMMAND}
  -DKILN_SOURCE=${PROJECT_SOURCE_DIR} -DSETTINGS=${CMAKE_CURRENT_BINARY_DIR}/settings.cmake
  -DWORK=${CMAKE_CURRENT_BINARY_DIR}/parent -DWITH_CUDA=${kiln_with_cuda}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/subproject.cmake)
set_tests_properties(install.moved install.subproject PROPERTIES ENVIRONMENT "CMAKE_GENERATOR=${generator}")
set_tests_properties(install.moved PROPERTIES COST 50) # a long test starts early, and so does not run alone at the end
