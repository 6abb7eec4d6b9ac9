add_executable(echo "${CMAKE_CURRENT_LIST_DIR}/echo.cc")
target_link_libraries(echo PRIVATE oxcart::rpc)

if(TARGET oxcart::batching)
  add_executable(pad "${CMAKE_CURRENT_LIST_DIR}/pad.cc")
  target_link_libraries(pad PRIVATE oxcart::batching)
  add_executable(whole_torch "${CMAKE_CURRENT_LIST_DIR}/whole_torch.cc")
  target_link_libraries(whole_torch PRIVATE oxcart::oxcart)
endif()
