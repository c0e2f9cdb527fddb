add_subdirectory(hub)
add_subdirectory(convert)

ls_library(ls_schedule
  SOURCES cache/budget.c cache/tables.c cache/index.c cache/pool.c cache/pages.c schedule/step.c
          schedule/jobs.c schedule/admission.c schedule/compose.c schedule/prefix_groups.c
          schedule/beams.c
  LINK ls_base)
ls_library(ls_model
  SOURCES checkpoint/checkpoint.c checkpoint/weight_spec.c checkpoint/reading.c
          checkpoint/smoothing.c checkpoint/weights.c config/family.c config/config.c
          config/layers.c config/reshaping.c config/rope.c model/model.c model/pass.c
          model/forward.c model/attention.c model/latent.c
  LINK ls_fields ls_shards ls_schedule)
ls_library(ls_engine
  SOURCES measure/measure.c plan/plan.c plan/cost.c runtime/startup.c runtime/agreement.c
          runtime/stepping.c runtime/limits.c runtime/requests.c runtime/shard.c runtime/runner.c
  LINK ls_schedule ls_model ls_text ls_chat ls_hub ls_placement PkgConfig::crypto)
