add_subdirectory(text)
add_subdirectory(hub)
add_subdirectory(convert)

ls_library(ls_schedule
  SOURCES cache/budget.c cache/tables.c cache/index.c cache/pool.c cache/pages.c schedule/step.c schedule/jobs.c
          schedule/admission.c schedule/compose.c schedule/sharing.c schedule/beams.c
  LINK ls_base)
ls_library(ls_model
  SOURCES model/family.c model/config.c model/layers.c model/reshaping.c model/rope.c model/checkpoint.c
          model/recipe.c model/model.c model/reading.c model/balance.c model/weights.c
          model/pass.c model/forward.c model/attention.c model/latent.c
  LINK ls_fields ls_shards ls_schedule)
ls_library(ls_engine
  SOURCES startup.c agreement.c stepping.c limits.c requests.c plan.c cost.c measure.c shard.c runner.c
  LINK ls_schedule ls_model ls_text ls_chat ls_hub ls_placement PkgConfig::crypto)
