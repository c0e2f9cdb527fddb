ls_library(ls_launch
  SOURCES job.c convert.c fetch.c
          cli/display.c cli/help.c cli/input.c cli/local_ranks.c cli/option_table.c cli/options.c
          cli/output.c cli/standard_output.c cli/table.c cli/vllm.c
          api/ api/common/ api/endpoints/ api/fields/
          generate/ serve/ chat/ plan/ results/ bench/ eval/ report/ doctor/
  LINK ls_collectives_selftest ls_node_info ls_convert ls_engine PkgConfig::edit PkgConfig::event)

# --tensor-parallel-size prefers the mpirun that lies beside this build's mpicc.
get_filename_component(mpi_programs "${MPI_C_COMPILER}" DIRECTORY)
set_source_files_properties(cli/local_ranks.c PROPERTIES
  COMPILE_DEFINITIONS "MPIRUN_PATH=\"${mpi_programs}/mpirun\"")

# ls_program(NAME LIBRARIES...) links the program with a CUDA back end: the real or the emulated one.
function(ls_program name)
  add_executable(${name} ${PROJECT_SOURCE_DIR}/launch/main.c)
  target_link_libraries(${name} PRIVATE ls_launch ls_engine ls_placement ${ARGN})
endfunction()

ls_program(lockstep ls_cuda ls_nccl)

add_executable(write-manual cli/manual.c cli/option_table.c)
target_link_libraries(write-manual PRIVATE ls_fields)
set_target_properties(write-manual PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(page ${PROJECT_BINARY_DIR}/lockstep.1)
add_custom_command(OUTPUT ${page} COMMAND write-manual > ${page} DEPENDS write-manual)
add_custom_target(manual ALL DEPENDS ${page})
