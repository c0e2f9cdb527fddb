ls_library(ls_test_gpu SOURCES gpu.c LINK ls_suite)
set(layout_table ${PROJECT_SOURCE_DIR}/../shared/fragment-layouts.json)

# For a real GPU. tests/on-gpu runs them.
add_library(ls_hopper_layouts OBJECT hopper_layouts.cu)
set_target_properties(ls_hopper_layouts PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(ls_hopper_layouts PRIVATE -gencode=arch=compute_90a,code=sm_90a)
target_link_libraries(ls_hopper_layouts PRIVATE ls_test_gpu)
add_executable(test_layouts_gpu layouts.cu $<TARGET_OBJECTS:ls_hopper_layouts>)
target_link_libraries(test_layouts_gpu PRIVATE ls_test_gpu ls_cuda PkgConfig::jansson)
add_executable(test_collectives_gpu collectives.c)
target_link_libraries(test_collectives_gpu
  PRIVATE ls_test_gpu ls_ops_suite ls_collectives_selftest ls_nccl ls_cuda)
add_executable(test_peer_collectives_gpu peer_collectives.c)
target_link_libraries(test_peer_collectives_gpu
  PRIVATE ls_test_gpu ls_ops_suite ls_collectives_selftest ls_nccl ls_cuda)

if(NOT TARGET ls_emulator)
  return()
endif()

ls_emulated_sources(sources layouts.cu hopper_layouts.cu)
add_executable(test_layouts_emulated ${sources})
target_link_libraries(test_layouts_emulated PRIVATE ls_test_gpu ls_cuda_emulated PkgConfig::jansson)
ls_test(layouts_emulated test_layouts_emulated ${layout_table})

ls_emulated_sources(sources mistakes.cu)
ls_c_test(emulator SOURCES ${sources} LINK ls_test_gpu ls_cuda_emulated)

ls_emulated_sources(sources hopper_mistakes.cu)
ls_c_test(emulator_hopper SOURCES ${sources} LINK ls_test_gpu ls_cuda_emulated)

add_executable(test_collectives_emulated collectives.c)
target_link_libraries(test_collectives_emulated
  PRIVATE ls_test_gpu ls_ops_suite ls_collectives_selftest ls_nccl_emulated ls_cuda_emulated)
ls_test(collectives_emulated mpirun --allow-run-as-root --oversubscribe --mca pml ob1
  --mca btl self,vader -np 3 $<TARGET_FILE:test_collectives_emulated> --mistakes)

add_executable(test_peer_collectives_emulated peer_collectives.c)
target_link_libraries(test_peer_collectives_emulated
  PRIVATE ls_test_gpu ls_ops_suite ls_collectives_selftest ls_nccl_emulated ls_cuda_emulated)
foreach(ranks 2 3 7 8)
  ls_test(peer_collectives_${ranks} env EMULATED_NVLINK=1 HWLOC_COMPONENTS=-linux:pci,-linux:io
    HWLOC_PLUGINS_PATH= mpirun --allow-run-as-root --oversubscribe
    --mca pml ob1 --mca btl self,vader --mca mpi_yield_when_idle 1 -np ${ranks}
    $<TARGET_FILE:test_peer_collectives_emulated>)
endforeach()

# The operations again on other GPUs. To save time, only thorough runs sanitize these too.
set(operations $<TARGET_FILE:test_ops_emulated_unsanitized>)
if(NOT "$ENV{LOCKSTEP_THOROUGH}" STREQUAL "")
  set(operations $<TARGET_FILE:test_ops_emulated>)
endif()
# With the least shared memory, no dependent launch, and enough SMs to cut work finely.
ls_test(ops_emulated_sm86 env LOCKSTEP_EMULATED_GPU=86,40 ${operations})
# And with dependent launch on enough SMs that the fused attention merges its parts in several
# rounds, and that one token's experts have an SM each at any top_k.
ls_test(ops_emulated_many_sms env LOCKSTEP_EMULATED_GPU=90,25 ${operations})
