add_executable(echo "${CMAKE_CURRENT_LIST_DIR}/echo.cc")
target_link_libraries(echo PRIVATE oxcart::rpc)

if(TARGET oxcart::core)
  add_executable(double "${CMAKE_CURRENT_LIST_DIR}/double.cc")
  target_link_libraries(double PRIVATE oxcart::core)
endif()

if(TARGET oxcart::batching AND NOT CORE_ONLY)
  add_executable(pad "${CMAKE_CURRENT_LIST_DIR}/pad.cc")
  target_link_libraries(pad PRIVATE oxcart::batching)
  add_executable(whole_torch "${CMAKE_CURRENT_LIST_DIR}/whole_torch.cc")
  target_link_libraries(whole_torch PRIVATE oxcart::oxcart)
endif()
