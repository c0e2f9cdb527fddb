# These link neither CUDA nor MPI.
ls_c_test(shards SOURCES shards.c LINK ls_shards)
ls_c_test(topology SOURCES topology.c machine.c LINK ls_topology)
ls_c_test(scheduler SOURCES scheduler.c simulator.c device.c LINK ls_schedule)
ls_c_test(drafts SOURCES drafts.c simulator.c device.c LINK ls_schedule)
ls_c_test(states SOURCES states.c simulator.c device.c LINK ls_schedule)
ls_c_test(budget SOURCES budget.c LINK ls_schedule)
ls_c_test(geometry SOURCES geometry.c LINK ls_schedule)
ls_c_test(config SOURCES config.c LINK ls_model)
ls_c_test(quantise SOURCES quantise.c LINK ls_model)

# The public planning interface. It is part of the engine's library, but starts no MPI or device.
ls_c_test(planner SOURCES planner.c LINK ls_engine)
target_link_libraries(test_planner PRIVATE ls_cuda) # for the size of the CUDA workspace

set(replicas ${PROJECT_SOURCE_DIR}/engine/replicas)
ls_c_test(replicas SOURCES replicas.c ${replicas}/balancer.c ${replicas}/prefix_index.c
  LINK ls_schedule ls_group)

set(launch ${PROJECT_SOURCE_DIR}/launch)
ls_c_test(findings SOURCES findings.c ${launch}/doctor/findings.c LINK ls_fields)
ls_c_test(grading
  SOURCES grading.c ${launch}/eval/rules.c ${launch}/eval/prose.c ${launch}/eval/statistics.c
  LINK ls_fields)

set(runtime ${PROJECT_SOURCE_DIR}/engine/runtime)
ls_c_test(constraints
  SOURCES constraints.c ../text/fixture.c ${runtime}/constraints.c ${runtime}/mask_budget.c
  LINK ls_text)
