# Embeds sample.txt, the built-in calibration text, as the C string ls_sample_text.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS sample.txt)
file(READ sample.txt bytes HEX)
string(REGEX REPLACE ".." "\\\\x\\0" bytes ${bytes})
file(CONFIGURE OUTPUT sample.c CONTENT "const char ls_sample_text[] = \"@bytes@\";\n" @ONLY)

ls_library(ls_convert
  SOURCES ./ ${CMAKE_CURRENT_BINARY_DIR}/sample.c
  LINK ls_engine ls_symbols)
