ls_library(ls_shards SOURCES shards.c)
ls_library(ls_group SOURCES group.c links.c watchdog.c world.c host_collectives.c
  LINK ls_base MPI::MPI_C)
# A program adds the CUDA side: ls_cuda and ls_nccl, or their emulated twins.
ls_library(ls_placement SOURCES placement.c cores.c LINK ls_group ls_shards ls_cpu PkgConfig::hwloc)
add_subdirectory(nccl)
