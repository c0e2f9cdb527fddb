ls_library(ls_shards SOURCES shards.c)
ls_library(ls_topology SOURCES topology.c LINK ls_base ls_shards PkgConfig::hwloc)
ls_library(ls_group SOURCES group.c links.c watchdog.c world.c collectives.c host_collectives.c
  LINK ls_base MPI::MPI_C)
# A program adds the CUDA side: ls_cuda and ls_nccl, or their emulated twins.
ls_library(ls_placement SOURCES placement.c cores.c trial.c LINK ls_group ls_topology ls_cpu)
ls_library(ls_survey SOURCES survey.c LINK ls_base MPI::MPI_C PkgConfig::hwloc)
ls_library(ls_collectives_proof SOURCES proof.c LINK ls_proof ls_group)
add_subdirectory(nccl)
