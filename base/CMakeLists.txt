ls_library(ls_base SOURCES error.c host.c process.c scratch.c LINK m
  OPTIONS -DLOCKSTEP_VERSION="${PROJECT_VERSION}")
ls_library(ls_fields SOURCES fields.c sampler_fields.c LINK ls_base PkgConfig::jansson)
ls_library(ls_symbols SOURCES symbols.c LINK ls_base ${CMAKE_DL_LIBS})
