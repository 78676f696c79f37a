# Compiles the page's files and its plotting library into lowtide_report, as PageTemplate().

# Sets `variable` to the files' contents, and configures again when one of them changes.
function(lowtide_read variable)
  set(contents "")
  foreach(path IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH path BASE_DIRECTORY ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/page)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} text)
    string(APPEND contents "${text}")
  endforeach()
  set(${variable} "${contents}" PARENT_SCOPE)
endfunction()

block()
  lowtide_read(page index.html)
  lowtide_read(style ${LOWTIDE_LIBRARIES}/uplot/uplot.css style.css)
  lowtide_read(script common.js plot.js charts.js tables.js summary.js advice.js main.js)
  lowtide_read(library ${LOWTIDE_LIBRARIES}/uplot/uplot.js)
  string(CONFIGURE "${page}" page @ONLY)

  set(source ${PROJECT_BINARY_DIR}/page_template.cc)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
#include "report/page.h"

std::string_view lowtide::core::PageTemplate() { return R"lowtide(@page@)lowtide"; }
]])
  target_sources(lowtide_report PRIVATE ${source})
endblock()
