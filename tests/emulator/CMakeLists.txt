# Sets `result` to the given sources, with each .cu file wrapped for the host compiler.
function(ls_emulated_sources result)
  foreach(source ${ARGN})
    if(source MATCHES "([^/]+)\\.cu$")
      get_filename_component(original ${source} ABSOLUTE)
      set(source ${CMAKE_CURRENT_BINARY_DIR}/${CMAKE_MATCH_1}.cu.cpp)
      file(CONFIGURE OUTPUT ${source}
        CONTENT "#include \"tests/emulator/hopper_primitives.h\"\n#include \"${original}\"\n")
    endif()
    list(APPEND wrapped ${source})
  endforeach()
  set(${result} ${wrapped} PARENT_SCOPE)
endfunction()

# Lets the product find an emulated library's functions by name in the program itself.
function(ls_export library prefix any_function)
  foreach(target ${library} ${library}_checked)
    target_link_options(${target} INTERFACE
      "LINKER:--undefined=${any_function}" "LINKER:--export-dynamic-symbol=${prefix}*")
  endforeach()
endfunction()

find_library(BOOST_CONTEXT_LIBRARY NAMES libboost_context.a boost_context)

if(LOCKSTEP_HAS_NCCL AND BOOST_CONTEXT_LIBRARY AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fno-strict-aliasing;-ffp-contract=off;-Wno-unknown-pragmas>")

  ls_library(ls_emulator SOURCES gpu.cpp memory.cpp streams.cpp threads.cpp warp.cpp cublas.cpp
    cublas_lt.cpp peers.cpp
    async_proxy.cpp barriers.cpp wgmma.cpp LINK ${BOOST_CONTEXT_LIBRARY})
  set_source_files_properties(warp.cpp cublas.cpp cublas_lt.cpp PROPERTIES COMPILE_OPTIONS -O2)
  set_source_files_properties(async_proxy.cpp wgmma.cpp
    PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

  file(GLOB sources CONFIGURE_DEPENDS
    ${PROJECT_SOURCE_DIR}/kernels/cuda/*.c ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
  list(FILTER sources EXCLUDE REGEX "/no_cuda\\.c$")
  ls_emulated_sources(sources ${sources})
  ls_library(ls_cuda_emulated KERNELS SOURCES ${sources} LINK ls_emulator ls_symbols
    OPTIONS -DLS_CUBLAS_SONAME=NULL)
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/kernels/cuda/gpu_info.c
    PROPERTY COMPILE_DEFINITIONS LS_CUDA_ARCHITECTURES="emulated")
  # GCC 12 vectorises the loop over the routed experts with a load past their end.
  set_property(SOURCE ${CMAKE_CURRENT_BINARY_DIR}/experts.cu.cpp
    PROPERTY COMPILE_OPTIONS -fno-tree-loop-vectorize)
  ls_export(ls_cuda_emulated cublas cublasCreate_v2)
  ls_export(ls_cuda_emulated cublasLt cublasLtMatmul)

  set(collectives ${PROJECT_SOURCE_DIR}/parallel/collectives)
  ls_library(ls_nccl_emulated
    SOURCES ${collectives}/nccl.c ${collectives}/peer.c ${collectives}/peer_choice.c
      ${collectives}/awake_clock.c nccl.cpp
    LINK ls_cuda_emulated ls_group ls_symbols OPTIONS -DLS_NCCL_SONAME=NULL -DOMPI_SKIP_MPICXX)
  ls_export(ls_nccl_emulated nccl ncclGetUniqueId)

  ls_program(lockstep-emulated ls_cuda_emulated ls_nccl_emulated)
else()
  set(needs "GCC, the headers of CUDA and NCCL, and libboost-context-dev")
  foreach(name emulator emulator_hopper layouts_emulated collectives_emulated)
    ls_test(${name} sh -c "echo 'Skipped: the emulator needs ${needs}' && exit 77")
  endforeach()
endif()

ls_python_test(steps_emulated emulator.test_steps)
ls_python_test(prefill_steps_emulated emulator.test_prefill_steps)
ls_python_test(hopper_check emulator.test_hopper_check)

if(LOCKSTEP_HAS_CUDA)
  add_subdirectory(checks)
  ls_python_test(machine_code emulator.test_machine_code.Kernels)
  ls_python_test(machine_code_loops emulator.test_machine_code.MeasuredLoops)
  ls_python_test(machine_code_layer emulator.test_layer_code)
  ls_python_test(machine_code_linear emulator.test_linear_code)
  set_property(TEST machine_code machine_code_loops machine_code_layer machine_code_linear
    APPEND PROPERTY ENVIRONMENT
    LOCKSTEP_CUDA_BIN=${CUDAToolkit_BIN_DIR} LOCKSTEP_NVCC_VERSION=${CMAKE_CUDA_COMPILER_VERSION})
endif()
