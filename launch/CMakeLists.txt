ls_library(ls_findings SOURCES doctor/findings.c LINK ls_base PkgConfig::jansson)
ls_library(ls_marking SOURCES eval/rules.c eval/prose.c eval/statistics.c
  LINK ls_base PkgConfig::jansson)
ls_library(ls_launch
  SOURCES options.c display.c job.c reader.c request.c prompts.c outcome.c input.c answers.c resume.c batch.c
          generate.c tokenize.c fetch.c convert.c plan.c plan_table.c estimate.c results.c
          bench/bench.c bench/trial.c bench/rows.c bench/print.c
          report/report.c report/cells.c report/sections.c report/page.c
          report/quality.c report/heat.c report/plots.c report/chart.c report/axis.c report/markup.c
          eval/eval.c eval/arguments.c eval/exam.c eval/table.c
          eval/perplexity.c eval/quiz.c eval/retrieval.c eval/instructions.c
          doctor/doctor.c doctor/trials.c doctor/print.c
          serve/serve.c serve/access.c serve/connections.c serve/replies.c serve/routes.c
          serve/mailbox.c serve/desk.c serve/clerks.c serve/driver.c serve/openai.c
          serve/logprobs.c serve/metrics.c
  LINK ls_findings ls_marking ls_collectives_proof ls_survey ls_convert ls_engine PkgConfig::event)

# ls_program(NAME LIBRARIES...) links the program with a CUDA side.
function(ls_program name)
  add_executable(${name} ${PROJECT_SOURCE_DIR}/launch/main.c)
  target_link_libraries(${name} PRIVATE ls_launch ls_engine ls_placement ${ARGN})
endfunction()

ls_program(lockstep ls_cuda ls_nccl)

add_executable(write-manual manual.c)
target_link_libraries(write-manual PRIVATE ls_launch ls_engine ls_placement ls_cuda ls_nccl)
set_target_properties(write-manual PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(page ${PROJECT_BINARY_DIR}/lockstep.1)
add_custom_command(OUTPUT ${page} COMMAND write-manual > ${page} DEPENDS write-manual)
add_custom_target(manual ALL DEPENDS ${page})
