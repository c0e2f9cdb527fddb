ls_library(ls_shards SOURCES shards.c)
ls_library(ls_topology SOURCES placement/topology.c LINK ls_base ls_shards PkgConfig::hwloc)
ls_library(ls_group SOURCES group/group.c watchdog/links.c watchdog/watchdog.c group/world.c collectives/collectives.c collectives/host.c
  LINK ls_base MPI::MPI_C)
# A program adds the CUDA side: ls_cuda and ls_nccl, or their emulated twins.
ls_library(ls_placement SOURCES placement/placement.c placement/cores.c collectives/startup_check.c LINK ls_group ls_topology ls_cpu)
ls_library(ls_node_info SOURCES placement/node_info.c LINK ls_base MPI::MPI_C PkgConfig::hwloc)
ls_library(ls_collectives_selftest SOURCES collectives/selftest.c LINK ls_selftest ls_group)
add_subdirectory(collectives)
