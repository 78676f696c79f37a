# Compiles the cards and the trained model into lowtide_predict, as ShippedCards() and ShippedModel().

block()
  lowtide_read(cards ${CMAKE_CURRENT_LIST_DIR}/data/cards.csv)
  lowtide_read(model ${CMAKE_CURRENT_LIST_DIR}/data/model.json)
  set(source ${PROJECT_BINARY_DIR}/cost_files.cc)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
#include <string_view>

namespace lowtide::core::cost {
std::string_view ShippedCards() { return R"lowtide(@cards@)lowtide"; }
std::string_view ShippedModel() {
  static constexpr char kText[] = R"lowtide(@model@)lowtide";
  return {kText, sizeof(kText) - 1};
}
}
]])
  target_sources(lowtide_predict PRIVATE ${source})
endblock()
