add_subdirectory(hub)
add_subdirectory(convert)

ls_library(ls_schedule SOURCES cache/ schedule/ LINK ls_base)
ls_library(ls_model SOURCES config/ checkpoint/ model/
  LINK PkgConfig::pcre2 ls_fields ls_shard_index ls_shards ls_schedule OpenMP::OpenMP_C)
# Rounding must give the same bits with and without FMA. The other two options let its loops vectorise.
set_source_files_properties(checkpoint/quantise.c PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-trapping-math;-fno-math-errno")
ls_library(ls_engine SOURCES draft/ plan/ runtime/ replicas/ measure/
  LINK ls_schedule ls_model ls_text ls_chat ls_hub ls_placement PkgConfig::crypto)
