# Finds Python, and sets TORCH_JSON to what query_torch.py says of the torch that it imports.

find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  oxcart_stop("no Python 3.11 or later with headers; run: sudo apt-get install python3-dev")
endif()

# The build backend asks on our behalf, because an isolated build cannot import the user's torch.
set(TORCH_JSON "$ENV{OXCART_TORCH_JSON}")
if(NOT TORCH_JSON)
  execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/query_torch.py"
                  OUTPUT_VARIABLE TORCH_JSON
                  ERROR_VARIABLE reason ERROR_STRIP_TRAILING_WHITESPACE
                  RESULT_VARIABLE failed)
  if(failed)
    oxcart_stop("${reason}")
  endif()
endif()
