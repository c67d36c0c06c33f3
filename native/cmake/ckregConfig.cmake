# ckreg_add_plugin(<family> CATALOG <file> DESTINATION <package folder>
#                  [CPU_HEADER <file>] [CUDA_HEADER <file>] [SOURCES <file>...]
#                  [CUDA_SOURCES <file>...])
#
# Builds the extension module `_kernels` from the family's rows of the catalog, and installs it with
# those rows. Each header defines, for the rows of its targets:
#
#   template <class Params> ckreg::Kernel* make_kernel(const ckreg::Problem&);
include_guard(DIRECTORY)

set(CKREG_CUDA "AUTO" CACHE STRING "Build the CUDA instances: AUTO, ON or OFF")
if(DEFINED ENV{CKREG_CUDA})
  set(CKREG_CUDA "$ENV{CKREG_CUDA}")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# A macro, because a language must be enabled at file scope.
macro(ckreg_add_plugin family)
  cmake_parse_arguments(_ckreg "" "CUDA_HEADER" "" ${ARGN})
  set(_ckreg_no_cuda "")
  if(NOT CKREG_CUDA OR NOT _ckreg_CUDA_HEADER)
    set(_ckreg_no_cuda "built with CKREG_CUDA=OFF")
  else()
    include(CheckLanguage)
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
      enable_language(CUDA)
      if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5)
        set(_ckreg_no_cuda "built with nvcc ${CMAKE_CUDA_COMPILER_VERSION}, and 12.5 is needed")
      endif()
    else()
      unset(CMAKE_CUDA_COMPILER CACHE)  # look again next time
      set(_ckreg_no_cuda "nvcc was not found when the plugin was built")
    endif()
    if(_ckreg_no_cuda AND NOT CKREG_CUDA STREQUAL "AUTO")
      message(FATAL_ERROR "CKREG_CUDA is ${CKREG_CUDA}, but ${_ckreg_no_cuda}")
    endif()
  endif()
  _ckreg_add_module(${family} "${_ckreg_no_cuda}" ${ARGN})
endmacro()

function(_ckreg_add_module family no_cuda)
  cmake_parse_arguments(arg "" "CATALOG;DESTINATION;CPU_HEADER;CUDA_HEADER" "SOURCES;CUDA_SOURCES" ${ARGN})
  cmake_path(GET CMAKE_CURRENT_FUNCTION_LIST_DIR PARENT_PATH native)
  cmake_path(ABSOLUTE_PATH arg_CATALOG)
  set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated/${family}")

  set(leave_out "")
  if(no_cuda)
    list(APPEND leave_out --leave-out sm_80 "${no_cuda}" --leave-out sm_90a "${no_cuda}")
  endif()
  if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    foreach(target cpu-avx2 cpu-avx512 cpu-avx512bf16)
      list(APPEND leave_out --leave-out ${target} "built for ${CMAKE_SYSTEM_PROCESSOR}")
    endforeach()
  endif()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${native}/cmake/generate.py" "${arg_CATALOG}" ${family}
            "${generated}" "--cpu-header=${arg_CPU_HEADER}" "--cuda-header=${arg_CUDA_HEADER}"
            ${leave_out}
    OUTPUT_VARIABLE names COMMAND_ERROR_IS_FATAL ANY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
               "${arg_CATALOG}" "${native}/cmake/generate.py" "${native}/cmake/reader.py")

  set(flags_cpu-avx2 -mavx2 -mfma -mf16c)
  set(flags_cpu-avx512 ${flags_cpu-avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(flags_cpu-avx512bf16 ${flags_cpu-avx512} -mavx512vbmi -mavx512bf16)
  # Hopper runs the sm_80 instances for float32 and float64, so it gets machine code and no wait
  # for the driver to compile PTX.
  set(flags_sm_80 -gencode=arch=compute_80,code=compute_80 -gencode=arch=compute_80,code=sm_80
                  -gencode=arch=compute_80,code=sm_90)
  set(flags_sm_90a -gencode=arch=compute_90a,code=sm_90a)

  file(GLOB shared CONFIGURE_DEPENDS "${native}/src/cpu_*.cpp")
  add_library(${family}_kernels OBJECT ${shared} ${arg_SOURCES})
  foreach(name IN LISTS names)
    string(REGEX MATCH "^[^.]+" target "${name}")
    set_source_files_properties("${generated}/${name}" PROPERTIES COMPILE_OPTIONS "${flags_${target}}")
    target_sources(${family}_kernels PRIVATE "${generated}/${name}")
  endforeach()
  target_include_directories(${family}_kernels PUBLIC "${native}/include" "${CMAKE_CURRENT_SOURCE_DIR}")
  target_compile_features(${family}_kernels PUBLIC cxx_std_20)
  target_compile_options(${family}_kernels PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
  target_link_libraries(${family}_kernels PUBLIC OpenMP::OpenMP_CXX)
  set_target_properties(${family}_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON
                        CXX_VISIBILITY_PRESET hidden CXX_SCAN_FOR_MODULES OFF)

  pybind11_add_module(${family} MODULE NO_EXTRAS "${native}/src/module.cpp")
  target_link_libraries(${family} PRIVATE ${family}_kernels)
  set_target_properties(${family} PROPERTIES OUTPUT_NAME _kernels CXX_SCAN_FOR_MODULES OFF)

  if(NOT no_cuda)
    file(GLOB shared CONFIGURE_DEPENDS "${native}/src/cuda_*.cu")
    target_sources(${family}_kernels PRIVATE ${shared} ${arg_CUDA_SOURCES})
    # These serve Hopper's instances too, and so must be able to wait for a kernel that they overlap.
    set_source_files_properties(${arg_CUDA_SOURCES} PROPERTIES COMPILE_OPTIONS
      "-gencode=arch=compute_80,code=compute_80;-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_90,code=sm_90")
    set_source_files_properties(${shared} PROPERTIES COMPILE_OPTIONS "${flags_sm_80}")
    target_compile_options(${family}_kernels PRIVATE
                           $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --diag-suppress=177>)
    target_compile_definitions(${family} PRIVATE CKREG_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
    # The static runtime lets the module import on a machine with no driver.
    set_target_properties(${family} ${family}_kernels PROPERTIES CUDA_ARCHITECTURES OFF
                          CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  endif()

  install(TARGETS ${family} LIBRARY DESTINATION "${arg_DESTINATION}")
  install(FILES "${generated}/instances.yaml" DESTINATION "${arg_DESTINATION}")
endfunction()
