# The text to calibrate on when none is given becomes a string.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS sample.txt)
file(READ sample.txt bytes HEX)
string(REGEX REPLACE ".." "\\\\x\\0" bytes ${bytes})
file(CONFIGURE OUTPUT sample.c CONTENT "const char ls_sample_text[] = \"@bytes@\";\n" @ONLY)

ls_library(ls_convert
  SOURCES convert.c projections.c output.c folder.c dense.c
          calibration.c layerwise.c aligned.c merging.c mixing.c ${CMAKE_CURRENT_BINARY_DIR}/sample.c
  LINK ls_engine ls_symbols)
