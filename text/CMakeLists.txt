ls_library(ls_text SOURCES json_memory.c unicode.c tokenizer/ output/
  grammar/ grammar/automaton/ grammar/regex/ grammar/schema/
  LINK ls_fields PkgConfig::crypto PkgConfig::pcre2 PkgConfig::utf8proc)
ls_library(ls_jinja SOURCES jinja/ LINK ls_text)
ls_library(ls_chat SOURCES chat/ public.c LINK ls_jinja)
