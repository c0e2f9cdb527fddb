pkg_check_modules(cunit REQUIRED IMPORTED_TARGET cunit)
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

ls_library(ls_suite SOURCES support/suite.c LINK ls_base ls_random PkgConfig::cunit)

# Registers a command as a test. One that exits with 77 shows as skipped. Tests run side by
# side, so OpenMP's threads must not spin for long.
function(ls_test name)
  add_test(NAME ${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900 ENVIRONMENT
    "LOCKSTEP_BUILD=${PROJECT_BINARY_DIR};PYTHONDONTWRITEBYTECODE=1;GOMP_SPINCOUNT=1000")
endfunction()

# ls_c_test(NAME SOURCES ... LINK ...) is a CUnit program under the sanitizers.
function(ls_c_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  list(TRANSFORM arg_LINK APPEND _checked REGEX "^ls_")
  add_executable(test_${name} ${arg_SOURCES})
  target_link_libraries(test_${name} PRIVATE ${arg_LINK} ls_suite_checked)
  ls_test(${name} test_${name})
endfunction()

# ls_python_test(NAME MODULE[.CLASS]) runs unittest cases under tests/.
function(ls_python_test name cases)
  ls_test(${name} ${Python3_EXECUTABLE} -m tests.support.main tests.${cases})
endfunction()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_subdirectory(emulator)
add_subdirectory(ops)
add_subdirectory(unit)
add_subdirectory(text)
add_subdirectory(hub)
add_subdirectory(fuzz)
add_subdirectory(parity)
add_subdirectory(program)
add_subdirectory(convert)
add_subdirectory(serve)
add_subdirectory(cluster)
add_subdirectory(install)
add_subdirectory(benchmarks)
