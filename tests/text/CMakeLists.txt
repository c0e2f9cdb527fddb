ls_c_test(tokenizer SOURCES test_tokenizer.c fixture.c LINK ls_text)
ls_c_test(stream SOURCES test_stream.c fixture.c LINK ls_text)
ls_c_test(reply SOURCES test_reply.c LINK ls_text)
ls_python_test(token_ids_small text.test_ids.Small)
ls_python_test(token_ids_corpus text.test_ids.Corpus)
ls_python_test(token_ids_real text.test_ids.Real)

add_executable(measure_tokenizer measure.c)
target_link_libraries(measure_tokenizer PRIVATE ls_text)
