# llama.cpp's libraries and the driver, all in bin/, which runs from wherever it is put.
cmake_minimum_required(VERSION 3.24)
project(driver LANGUAGES C CXX)

set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
set(GGML_CCACHE OFF CACHE BOOL "")
set(GGML_CUDA_NCCL OFF CACHE BOOL "")
set(GGML_CUDA_FA_QUANTS "f16-f16;q4_0-q4_0" CACHE STRING "")
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "")
# The kernels that source.py removes are still named by their callers, and are looked up only if one is called.
add_link_options(LINKER:-z,lazy LINKER:--allow-shlib-undefined)

if(GGML_CUDA)
  find_package(CUDAToolkit REQUIRED)
  # A bundle has nvml.h at its root, for a toolkit that lacks it.
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-idirafter${CMAKE_SOURCE_DIR}/../../../include>")
  if(NOT TARGET CUDA::cuda_driver)
    set(GGML_CUDA_NO_VMM ON CACHE BOOL "")
  endif()
  # A toolkit may come without cuBLAS, which JAX and PyTorch then have as a wheel.
  foreach(name cublas cublasLt)
    if(NOT TARGET CUDA::${name})
      file(GLOB library "${CUBLAS_WHEEL}/lib/lib${name}.so.*")
      if(NOT library)
        message(FATAL_ERROR "The CUDA toolkit has no ${name}; install it, or the wheel nvidia-cublas")
      endif()
      add_library(CUDA::${name} SHARED IMPORTED)
      set_target_properties(CUDA::${name} PROPERTIES IMPORTED_LOCATION "${library}")
      # Searched last, since the wheel's folder may hold another version of the toolkit's own headers.
      target_compile_options(CUDA::${name} INTERFACE "-Xcompiler=-idirafter${CUBLAS_WHEEL}/include")
    endif()
  endforeach()
endif()

add_subdirectory("${LLAMA_SOURCE}" llama.cpp EXCLUDE_FROM_ALL)
add_executable(driver driver.cpp)
target_compile_features(driver PRIVATE cxx_std_17)
target_link_libraries(driver PRIVATE llama)
