cmake_minimum_required(VERSION 3.22)
project(complete LANGUAGES C)

find_package(lockstep 0.1 REQUIRED)
add_executable(complete complete.c)
target_link_libraries(complete PRIVATE lockstep::lockstep)
