# A user's project, which takes kiln from a git URL, from a folder, or else from an install.
cmake_minimum_required(VERSION 3.25)
project(kiln_user CXX)

if(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(kiln GIT_REPOSITORY ${GIT_URL} GIT_TAG ${GIT_TAG})
  FetchContent_MakeAvailable(kiln)
elseif(FOLDER)
  add_subdirectory(${FOLDER} kiln)
else()
  find_package(kiln 0.1 CONFIG REQUIRED) # as 0.1's manual had it
endif()

add_executable(fit fit.cpp)
target_link_libraries(fit PRIVATE kiln::kiln)

if(WITH_KERNEL)
  enable_language(CUDA)
  add_library(kernel OBJECT kernel.cu)
  target_link_libraries(kernel PRIVATE kiln::kiln)
endif()
