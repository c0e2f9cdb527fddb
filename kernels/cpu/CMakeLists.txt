# The kernels are written once over vector.h, and compiled once for each instruction set.
set(sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sets avx2 avx512 avx512_bf16)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_bf16_flags ${avx512_flags} -mavx512bf16 -mavx512vbmi -mavx512vnni)
  set(avx512_bf16_sources delta_chunk.c)
endif()

foreach(set IN LISTS sets)
  ls_library(ls_cpu_${set} KERNELS
    SOURCES isa.c multiply.c multiply_4_bit.c weights.c matrix.c linear.c experts.c row_ops.c
            cache.c quantised_cache.c query_key_scaling.c
            attention.c gated_delta.c delta_rule.c sampling.c ${${set}_sources}
    LINK ls_cpu_threads
    OPTIONS -DISA_NAME=${set} ${${set}_flags} -ffp-contract=fast -fno-math-errno)
endforeach()
list(TRANSFORM sets PREPEND ls_cpu_)

ls_library(ls_cpu_threads SOURCES threads.c attention_tasks.c head_state.c
  LINK ls_base OpenMP::OpenMP_C)
ls_library(ls_cpu SOURCES device.c copy_pages.c join_columns.c route.c LINK ${sets})
