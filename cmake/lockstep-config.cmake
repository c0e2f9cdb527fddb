# find_package(lockstep) gives lockstep::lockstep, which brings MPI for the project's language.
include(CMakeFindDependencyMacro)
find_dependency(MPI)
include(${CMAKE_CURRENT_LIST_DIR}/lockstep-targets.cmake)
set_target_properties(lockstep::lockstep PROPERTIES INTERFACE_LINK_LIBRARIES
  "$<TARGET_NAME_IF_EXISTS:MPI::MPI_C>;$<TARGET_NAME_IF_EXISTS:MPI::MPI_CXX>")
