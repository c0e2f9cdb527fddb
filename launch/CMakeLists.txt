ls_library(ls_findings SOURCES doctor/findings.c LINK ls_base PkgConfig::jansson)
ls_library(ls_marking SOURCES eval/rules.c eval/prose.c eval/statistics.c
  LINK ls_base PkgConfig::jansson)
ls_library(ls_launch
  SOURCES job.c fetch.c convert.c api/reader.c api/request.c api/prompts.c api/outcome.c
          bench/bench.c bench/trial.c bench/rows.c bench/print.c cli/options.c cli/display.c
          cli/input.c doctor/doctor.c doctor/trials.c doctor/print.c eval/eval.c eval/arguments.c
          eval/eval_set.c eval/table.c eval/perplexity.c eval/quiz.c eval/retrieval.c
          eval/instructions.c generate/answers.c generate/resume.c generate/batch.c
          generate/generate.c generate/tokenize.c plan/plan.c plan/table.c plan/estimate.c
          report/report.c report/cells.c report/sections.c report/page.c report/quality.c
          report/heat.c report/plots.c report/chart.c report/axis.c report/markup.c
          results/results.c serve/serve.c serve/access.c serve/connections.c serve/replies.c
          serve/routes.c serve/mailbox.c serve/event_loop.c serve/workers.c serve/driver.c
          serve/openai.c serve/logprobs.c serve/metrics.c
  LINK ls_findings ls_marking ls_collectives_selftest ls_node_info ls_convert ls_engine PkgConfig::event)

# ls_program(NAME LIBRARIES...) links the program with a CUDA side.
function(ls_program name)
  add_executable(${name} ${PROJECT_SOURCE_DIR}/launch/main.c)
  target_link_libraries(${name} PRIVATE ls_launch ls_engine ls_placement ${ARGN})
endfunction()

ls_program(lockstep ls_cuda ls_nccl)

add_executable(write-manual cli/manual.c)
target_link_libraries(write-manual PRIVATE ls_launch ls_engine ls_placement ls_cuda ls_nccl)
set_target_properties(write-manual PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(page ${PROJECT_BINARY_DIR}/lockstep.1)
add_custom_command(OUTPUT ${page} COMMAND write-manual > ${page} DEPENDS write-manual)
add_custom_target(manual ALL DEPENDS ${page})
