ls_library(ls_grammar_fixture SOURCES grammar_fixture.c fixture.c
  LINK ls_text ls_random PkgConfig::cunit)

ls_c_test(tokenizer SOURCES test_tokenizer.c fixture.c LINK ls_text)
ls_c_test(stream SOURCES test_stream.c fixture.c LINK ls_text)
ls_c_test(reply SOURCES test_reply.c LINK ls_chat)
ls_c_test(chat_api SOURCES test_chat_api.c fixture.c LINK ls_chat)
ls_c_test(regex SOURCES test_regex.c LINK ls_grammar_fixture)
ls_c_test(matcher SOURCES test_matcher.c LINK ls_grammar_fixture)
ls_python_test(masks text.test_masks)
ls_python_test(token_ids_small text.test_ids.Small)
ls_python_test(token_ids_corpus text.test_ids.Corpus)
ls_python_test(token_ids_real text.test_ids.Real)

add_executable(measure_tokenizer measure.c)
target_link_libraries(measure_tokenizer PRIVATE ls_text)

# `render` has no sanitizers, which would be slow with published tokenizers and the largest inputs.
add_executable(render_checked render.c replies.c)
target_link_libraries(render_checked PRIVATE ls_chat_checked -Wl,--wrap=time)
add_executable(render render.c replies.c)
target_link_libraries(render PRIVATE ls_chat -Wl,--wrap=time)
ls_python_test(templates text.test_templates)
ls_python_test(chat text.test_chat)

add_executable(match_schema_checked match_schema.c)
target_link_libraries(match_schema_checked PRIVATE ls_grammar_fixture_checked)
add_executable(match_schema match_schema.c)
target_link_libraries(match_schema PRIVATE ls_grammar_fixture)
ls_python_test(schemas text.test_schemas)
ls_python_test(schemas_corpus text.test_schema_corpus)
ls_python_test(schemas_against_validator text.test_schema_validator)
ls_python_test(tools text.test_tools)
