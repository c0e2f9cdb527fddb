# The index parser is a library of its own, so that reading a checkpoint needs no libcurl.
ls_library(ls_shard_index SOURCES shard_index.c LINK ls_fields)
ls_library(ls_hub SOURCES blob.c cache.c hub.c names.c notice.c partial.c remote.c settings.c
           LINK ls_base ls_fields ls_model ls_shard_index PkgConfig::crypto PkgConfig::curl)
