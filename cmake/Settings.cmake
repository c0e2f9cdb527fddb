if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Lets a static library compile without waiting for the libraries that it links.
set(CMAKE_OPTIMIZE_DEPENDENCIES ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-D_GNU_SOURCE>"
                    "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow>")
if(LOCKSTEP_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>")
endif()

# Linking this builds a target, and what links it, under ASan and UBSan.
add_library(ls_sanitize INTERFACE)
set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
# Three of UBSan's checks, whose faults ASan finds once a pointer is used, and ASan's check of scopes
# double the time to compile unrolled kernels. A target with the property LS_KERNELS goes without.
set(lighter -fno-sanitize=null,pointer-overflow,object-size -fno-sanitize-address-use-after-scope)
target_compile_options(ls_sanitize INTERFACE ${sanitize} -O1 -g1
  "$<$<BOOL:$<TARGET_PROPERTY:LS_KERNELS>>:${lighter}>")
target_link_options(ls_sanitize INTERFACE ${sanitize})

# Lets the shared library and the program use the same objects. Only the public headers' functions are
# exported, so position-independent code still calls all the others directly.
function(ls_shareable)
  set_target_properties(${ARGN} PROPERTIES
    POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
endfunction()

# ls_library(NAME [KERNELS] SOURCES ... [LINK ...] [OPTIONS ...]) makes a static library and, for the tests,
# a copy NAME_checked under the sanitizers, which links the _checked copies of the other libraries.
# A source that ends in / stands for all C files of that folder.
function(ls_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "KERNELS" "" "SOURCES;LINK;OPTIONS")
  set(folders ${arg_SOURCES})
  list(FILTER folders INCLUDE REGEX "/$")
  list(FILTER arg_SOURCES EXCLUDE REGEX "/$")
  foreach(folder IN LISTS folders)
    file(GLOB files CONFIGURE_DEPENDS ${folder}*.c)
    list(APPEND arg_SOURCES ${files})
  endforeach()
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${arg_LINK})
  target_compile_options(${name} PRIVATE ${arg_OPTIONS})
  ls_shareable(${name})
  if(LOCKSTEP_TESTS)
    list(TRANSFORM arg_LINK APPEND _checked REGEX "^ls_")
    add_library(${name}_checked STATIC EXCLUDE_FROM_ALL ${arg_SOURCES})
    target_link_libraries(${name}_checked PUBLIC ${arg_LINK} ls_sanitize)
    target_compile_options(${name}_checked PRIVATE ${arg_OPTIONS})
    set_target_properties(${name}_checked PROPERTIES
      EXPORT_COMPILE_COMMANDS OFF LS_KERNELS ${arg_KERNELS})
  endif()
endfunction()
