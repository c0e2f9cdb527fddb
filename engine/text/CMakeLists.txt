ls_library(ls_text
  SOURCES added.c bpe.c decoder.c fields.c normal_form.c pattern.c pipeline.c recent.c
          recipe.c reply.c stream.c tokenizer.c unicode.c vocabulary.c
  LINK ls_base PkgConfig::jansson PkgConfig::pcre2 PkgConfig::utf8proc)
ls_library(ls_template
  SOURCES template/access.c template/calls.c template/case.c template/evaluate.c template/execute.c
          template/expressions.c template/filters.c template/format.c template/functions.c
          template/lexer.c template/list.c template/loops.c template/methods.c template/operators.c
          template/print.c template/run.c template/scopes.c template/sequences.c
          template/statements.c template/table.c template/template.c template/tests.c
          template/text.c template/value.c
  LINK ls_text)
ls_library(ls_chat
  SOURCES chat.c chat/conversation.c chat/dialect.c chat/files.c chat/messages.c plain.c
  LINK ls_template ls_fields)
