ls_library(ls_convert
  SOURCES convert.c projections.c output.c folder.c dense.c
  LINK ls_engine ls_symbols)
