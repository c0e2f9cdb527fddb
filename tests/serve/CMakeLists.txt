foreach(area IN ITEMS access client answers guards headers lifetime memory)
  ls_python_test(serve_${area} serve.test_${area})
endforeach()
