ls_library(ls_text
  SOURCES added.c bpe.c decoder.c fields.c normal_form.c pattern.c pipeline.c recent.c
          recipe.c reply.c stream.c tokenizer.c unicode.c vocabulary.c
  LINK ls_base PkgConfig::jansson PkgConfig::pcre2 PkgConfig::utf8proc)
