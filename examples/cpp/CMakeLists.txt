cmake_minimum_required(VERSION 3.20)
project(train CXX)

# Not find_package, since conda-forge puts the headers elsewhere than onnxruntime's own configuration says.
find_path(ORT_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(train train.cpp)
target_compile_features(train PRIVATE cxx_std_20)
target_include_directories(train PRIVATE ${ORT_HEADERS})
target_link_libraries(train PRIVATE ${ORT_LIBRARY} nlohmann_json::nlohmann_json)

# It may need a newer standard library than the compiler's, which then lies beside it.
cmake_path(GET ORT_LIBRARY PARENT_PATH ORT_FOLDER)
target_link_directories(train PRIVATE ${ORT_FOLDER})
