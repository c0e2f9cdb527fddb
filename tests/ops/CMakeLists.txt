ls_library(ls_ops_suite SOURCES suite.c LINK ls_selftest ls_suite)

ls_c_test(ops_cpu SOURCES main_cpu.c LINK ls_ops_suite ls_cpu)

if(TARGET ls_cuda_emulated)
  ls_c_test(ops_emulated SOURCES main_cuda.c LINK ls_ops_suite ls_cuda_emulated)
  add_executable(test_ops_emulated_unsanitized main_cuda.c)
  target_link_libraries(test_ops_emulated_unsanitized PRIVATE ls_ops_suite ls_cuda_emulated)
  ls_emulated_sources(sources prefill_plan.cu)
  ls_c_test(prefill_plan SOURCES ${sources} LINK ls_suite ls_cuda_emulated)
  target_include_directories(test_prefill_plan SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_options(test_prefill_plan PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas)
else()
  ls_test(ops_emulated sh -c "echo 'Skipped: the emulator needs the CUDA headers' && exit 77")
endif()

# Without the sanitizers, whose shadow memory keeps the CUDA driver from starting.
if(TARGET ls_cuda)
  add_executable(test_ops_gpu main_cuda.c)
  target_link_libraries(test_ops_gpu PRIVATE ls_ops_suite ls_cuda)
  ls_test(ops_gpu test_ops_gpu)
endif()
