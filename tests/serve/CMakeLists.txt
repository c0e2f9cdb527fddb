foreach(area IN ITEMS access client answers constraints frameworks guards headers lifetime memory translations)
  ls_python_test(serve_${area} serve.test_${area})
endforeach()
