# kiln::distributed is a library of its own, so that only the programs that use it need MPI and NCCL where they run.
# Without either it still builds, and runs jobs of one rank. Gives kiln_with_mpi and a summary in words.
kiln_read_switch(KILN_MPI mpi_wanted)
kiln_read_switch(KILN_NCCL nccl_wanted)
set(kiln_with_mpi OFF)
set(kiln_with_nccl OFF)

if(mpi_wanted)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3 QUIET COMPONENTS CXX)
  if(MPI_CXX_FOUND)
    set(kiln_with_mpi ON)
  elseif(NOT mpi_wanted STREQUAL "AUTO")
    message(FATAL_ERROR "KILN_MPI is ON, but MPI was not found: install Open MPI, or set MPI_HOME")
  endif()
endif()

if(kiln_with_mpi AND kiln_with_cuda AND nccl_wanted)
  find_path(KILN_NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS}
    PATH_SUFFIXES include)
  find_library(KILN_NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${kiln_cuda_rpath}
    PATH_SUFFIXES lib lib64)
  if(KILN_NCCL_INCLUDE_DIR AND KILN_NCCL_LIBRARY)
    set(kiln_with_nccl ON)
  endif()
endif()
if(nccl_wanted STREQUAL "ON" AND NOT kiln_with_nccl)
  message(FATAL_ERROR "KILN_NCCL is ON, which needs CUDA, MPI and NCCL: "
    "set NCCL_ROOT to the folder that holds include/nccl.h")
endif()

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/with(out)?_[a-z]+\\.cpp$")
kiln_join_sources(sources distributed)
add_library(kiln_distributed SHARED ${sources})
add_library(kiln::distributed ALIAS kiln_distributed)
set_target_properties(kiln_distributed PROPERTIES
  EXPORT_NAME distributed
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN
  INSTALL_RPATH_USE_LINK_PATH ON)
target_include_directories(kiln_distributed PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(kiln_distributed PUBLIC kiln PRIVATE kiln_warnings)
# Its time is spent in MPI, NCCL and kiln.
target_compile_options(kiln_distributed PRIVATE $<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O1>)

if(kiln_with_mpi)
  target_sources(kiln_distributed PRIVATE src/with_mpi.cpp)
  target_link_libraries(kiln_distributed PRIVATE MPI::MPI_CXX)
else()
  target_sources(kiln_distributed PRIVATE src/without_mpi.cpp)
endif()
if(kiln_with_nccl)
  target_sources(kiln_distributed PRIVATE src/with_nccl.cu)
  target_include_directories(kiln_distributed SYSTEM PRIVATE ${KILN_NCCL_INCLUDE_DIR})
  target_link_libraries(kiln_distributed PRIVATE CUDA::cudart_static ${KILN_NCCL_LIBRARY})
else()
  target_sources(kiln_distributed PRIVATE src/without_nccl.cpp)
endif()

if(KILN_INSTALL)
  install(TARGETS kiln_distributed EXPORT kiln-targets)
  install(DIRECTORY include/ TYPE INCLUDE COMPONENT headers)
else()
  set_target_properties(kiln_distributed PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
set(kiln_with_mpi ${kiln_with_mpi} PARENT_SCOPE)
if(kiln_with_nccl)
  set(kiln_distributed_summary "; MPI and NCCL" PARENT_SCOPE)
elseif(kiln_with_mpi)
  set(kiln_distributed_summary "; MPI" PARENT_SCOPE)
endif()
