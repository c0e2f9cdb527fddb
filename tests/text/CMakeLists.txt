ls_c_test(tokenizer SOURCES test_tokenizer.c fixture.c LINK ls_text)
ls_c_test(stream SOURCES test_stream.c fixture.c LINK ls_text)
ls_c_test(reply SOURCES test_reply.c LINK ls_text)
ls_c_test(reply_corpus SOURCES test_reply_corpus.c LINK ls_text)
ls_c_test(chat_api SOURCES test_chat_api.c fixture.c LINK ls_chat)
ls_python_test(token_ids_small text.test_ids.Small)
ls_python_test(token_ids_corpus text.test_ids.Corpus)
ls_python_test(token_ids_real text.test_ids.Real)

add_executable(measure_tokenizer measure.c)
target_link_libraries(measure_tokenizer PRIVATE ls_text)

# `render` has no sanitizers, which would be slow with published tokenizers and the largest inputs.
add_executable(render_checked render.c)
target_link_libraries(render_checked PRIVATE ls_chat_checked -Wl,--wrap=time)
add_executable(render render.c)
target_link_libraries(render PRIVATE ls_chat -Wl,--wrap=time)
ls_python_test(templates text.test_templates)
ls_python_test(chat text.test_chat)
