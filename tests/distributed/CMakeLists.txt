# distributed_tests runs on every rank of a job; faulty_job is a job that goes wrong in a way that its argument picks.
add_executable(distributed_tests main.cpp data_parallel_test.cpp job_test.cpp whole_batch_test.cpp)
target_link_libraries(distributed_tests PRIVATE kiln_test_support kiln::distributed)
target_precompile_headers(distributed_tests REUSE_FROM kiln_tests_pch)
add_executable(faulty_job faulty_job.cpp)
target_link_libraries(faulty_job PRIVATE kiln::distributed kiln_warnings)

function(kiln_add_job_test name)
  add_test(NAME distributed.${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/jobs.sh ${ARGN})
  set_tests_properties(distributed.${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600
    ENVIRONMENT "KILN_CACHE_DIR=;KILN_TEST_MPI=${kiln_with_mpi}")
endfunction()

foreach(ranks 1 2 3)
  kiln_add_job_test(ranks_${ranks} suite $<TARGET_FILE:distributed_tests> ${ranks} cpu mpi)
  kiln_add_job_test(ranks_${ranks}.cuda suite $<TARGET_FILE:distributed_tests> ${ranks} cuda automatic)
  kiln_add_job_test(ranks_${ranks}.nccl.cuda suite $<TARGET_FILE:distributed_tests> ${ranks} cuda nccl)
endforeach()
kiln_add_job_test(faults faults $<TARGET_FILE:faulty_job> cpu mpi)
kiln_add_job_test(faults.nccl.cuda faults $<TARGET_FILE:faulty_job> cuda nccl)
if(KILN_EXAMPLES)
  kiln_add_job_test(resume resume $<TARGET_FILE:train>)
endif()
