cmake_minimum_required(VERSION 3.25)
project(ckreg LANGUAGES NONE)

option(CKREG_BUNDLE "Build the first-party plugins into the package ckreg_bundled" ON)

# What a third party's find_package(ckreg) needs.
install(DIRECTORY native DESTINATION ckreg PATTERN __pycache__ EXCLUDE)
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/ckregConfig.cmake"
     [[include("${CMAKE_CURRENT_LIST_DIR}/native/cmake/ckregConfig.cmake")]] "\n")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/ckregConfig.cmake" DESTINATION ckreg)

if(CKREG_BUNDLE)
  set(CKREG_PACKAGE_PREFIX ckreg_bundled/)
  file(GLOB plugins RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/plugins" CONFIGURE_DEPENDS plugins/*/pyproject.toml)
  list(TRANSFORM plugins REPLACE "/pyproject.toml$" "")
  foreach(plugin IN LISTS plugins)
    if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/plugins/${plugin}/CMakeLists.txt")
      add_subdirectory(plugins/${plugin})
    endif()
    install(DIRECTORY plugins/${plugin}/src/ DESTINATION ckreg_bundled PATTERN __pycache__ EXCLUDE)
  endforeach()
endif()
