# Built with the tests, and run by hand: docs/speed.md.
add_executable(bench_schedule schedule.c)
target_link_libraries(bench_schedule PRIVATE ls_schedule ls_group)

# Fits the constants of plan's estimates: docs/plan.md.
add_executable(calibrate calibrate.c)
target_link_libraries(calibrate PRIVATE ls_engine ls_cuda)

# For rounding.py: docs/weights.md.
add_library(rounding MODULE rounding.c)
target_link_libraries(rounding PRIVATE ls_model)
set_target_properties(rounding PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

# For masks.py: docs/grammar.md.
add_library(masks MODULE masks.c)
target_link_libraries(masks PRIVATE ls_text)
set_target_properties(masks PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

# For gpu.py, whose dry run keeps its calls working.
if(LOCKSTEP_HAS_CUDA)
  add_executable(time_attention_gpu attention.c)
  target_link_libraries(time_attention_gpu PRIVATE ls_selftest ls_cuda)
endif()
if(TARGET ls_cuda_emulated)
  add_executable(time_attention_emulated attention.c)
  target_link_libraries(time_attention_emulated PRIVATE ls_selftest ls_cuda_emulated)
  ls_test(gpu_targets_dry_run ${Python3_EXECUTABLE} -m tests.benchmarks.gpu --dry-run --no-peer)
  ls_test(gpu_weight_targets_dry_run
    ${Python3_EXECUTABLE} -m tests.benchmarks.gpu --dry-run --no-peer --weights)
  ls_test(gpu_draft_targets_dry_run
    ${Python3_EXECUTABLE} -m tests.benchmarks.gpu --dry-run --no-peer --drafts)
endif()

if(TARGET CUDA::cupti)
  add_library(timeline_recorder MODULE timeline_recorder.c)
  target_link_libraries(timeline_recorder PRIVATE CUDA::cupti)
  set_target_properties(timeline_recorder PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endif()
ls_python_test(timeline benchmarks.test_timeline)
