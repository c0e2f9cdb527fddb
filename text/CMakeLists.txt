ls_library(ls_text
  SOURCES unicode.c output/reply.c output/detokenizer.c tokenizer/added.c tokenizer/bpe.c
          tokenizer/decoder.c tokenizer/fields.c tokenizer/normal_form.c tokenizer/pattern.c
          tokenizer/pipeline.c tokenizer/recent.c tokenizer/components.c tokenizer/tokenizer.c
          tokenizer/vocabulary.c
  LINK ls_base PkgConfig::jansson PkgConfig::pcre2 PkgConfig::utf8proc)
ls_library(ls_jinja
  SOURCES jinja/access.c jinja/calls.c jinja/case.c jinja/evaluate.c jinja/execute.c
          jinja/expressions.c jinja/filters.c jinja/format.c jinja/functions.c jinja/lexer.c
          jinja/list.c jinja/loops.c jinja/methods.c jinja/operators.c jinja/print.c jinja/run.c
          jinja/scopes.c jinja/sequences.c jinja/statements.c jinja/table.c jinja/template.c
          jinja/tests.c jinja/text.c jinja/value.c
  LINK ls_text)
ls_library(ls_chat
  SOURCES plain.c chat/chat.c chat/conversation.c chat/dialect.c chat/files.c chat/messages.c
  LINK ls_jinja ls_fields)
