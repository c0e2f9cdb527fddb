# tests/fuzz/run sets LOCKSTEP_FUZZ. Without it, a target only replays its seeds, as a test.
ls_library(ls_fuzz SOURCES fuzz.c mutate.c replay.c LINK ls_base PkgConfig::jansson)

# ls_fuzz_target(NAME LIBRARIES...) needs NAME.c here, and a function NAME in seeds.py.
function(ls_fuzz_target name)
  list(TRANSFORM ARGN APPEND _checked REGEX "^ls_")
  add_executable(fuzz_${name} ${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN} ls_fuzz_checked)
  if(LOCKSTEP_FUZZ)
    target_link_options(fuzz_${name} PRIVATE
      -fsanitize=fuzzer LINKER:--undefined=LLVMFuzzerCustomMutator)
  endif()
  ls_test(fuzz_${name} ${Python3_EXECUTABLE} -m tests.fuzz.replay ${name})
endfunction()

ls_fuzz_target(tokenizer ls_text)
ls_fuzz_target(safetensors ls_model)
ls_fuzz_target(template ls_chat)
target_sources(fuzz_template PRIVATE ../text/fixture.c)

add_library(ls_walk_checked STATIC walk.c)
target_link_libraries(ls_walk_checked PUBLIC ls_grammar_fixture_checked)
ls_fuzz_target(regex ls_walk)
ls_fuzz_target(schema ls_walk)

# The requests and replies, without the rest of the program.
file(GLOB_RECURSE reader CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/launch/api/*.c)
add_library(ls_reader_checked STATIC ${reader} calls.c ../text/fixture.c)
target_link_libraries(ls_reader_checked PUBLIC ls_chat_checked ls_model_checked)
set_target_properties(ls_reader_checked PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
ls_fuzz_target(request ls_reader)
