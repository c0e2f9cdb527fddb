# Finds the CUDA toolkit and NCCL, and sets LOCKSTEP_HAS_CUDA and LOCKSTEP_HAS_NCCL.
if(NOT LOCKSTEP_CUDA)
  return()
endif()

find_program(LOCKSTEP_NVCC NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc
  HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(LOCKSTEP_NVCC)
  execute_process(COMMAND ${LOCKSTEP_NVCC} --version OUTPUT_VARIABLE nvcc_version)
endif()
if(NOT nvcc_version MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
  message(STATUS "No CUDA toolkit 12 or newer: building for the CPU only")
  return()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  include(${CMAKE_CURRENT_LIST_DIR}/GpuArchitectures.cmake)
  ls_choose_gpu_architectures(CMAKE_CUDA_ARCHITECTURES ${LOCKSTEP_NVCC} "${LOCKSTEP_GPUS}")
  message(STATUS "GPU architectures: ${CMAKE_CUDA_ARCHITECTURES}")
endif()

set(CMAKE_CUDA_COMPILER ${LOCKSTEP_NVCC} CACHE FILEPATH "The CUDA compiler")
set(CMAKE_CUDA_STANDARD 17)
enable_language(CXX CUDA)
find_package(CUDAToolkit REQUIRED)
if(NOT CUDA_cublas_LIBRARY)
  message(STATUS "The CUDA toolkit has no cuBLAS: building for the CPU only")
  return()
endif()
set(LOCKSTEP_HAS_CUDA TRUE)

add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
if(LOCKSTEP_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()

set(nccl_hints ${NCCL_ROOT} $ENV{NCCL_ROOT} $ENV{NCCL_HOME} ${CUDAToolkit_BIN_DIR}/..)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${nccl_hints} PATH_SUFFIXES include)
find_library(NCCL_LIBRARY libnccl.so.2 HINTS ${nccl_hints} PATH_SUFFIXES lib64 lib)
if(NCCL_INCLUDE_DIR)
  set(LOCKSTEP_HAS_NCCL TRUE)
else()
  message(STATUS "No nccl.h: building for one GPU only")
endif()

# Lets a program that links `target` load `library` at run time from where it is now.
function(ls_loads target library)
  get_filename_component(folder ${library} DIRECTORY)
  if(library AND NOT folder IN_LIST CMAKE_C_IMPLICIT_LINK_DIRECTORIES)
    target_link_options(${target} INTERFACE "LINKER:--enable-new-dtags,-rpath,${folder}")
  endif()
endfunction()
