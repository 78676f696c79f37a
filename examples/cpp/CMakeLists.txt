# A project of its own: cmake -S . -B build -DCMAKE_PREFIX_PATH=<where Lowtide is installed>
cmake_minimum_required(VERSION 3.25)
project(lowtide_example LANGUAGES CXX)

find_package(lowtide 0.1 REQUIRED)

add_executable(train train.cc)
target_link_libraries(train PRIVATE lowtide::lowtide)
