foreach(area IN ITEMS access client answers constraints frameworks guards headers lifetime memory metrics
                     translations)
  ls_python_test(serve_${area} serve.test_${area})
endforeach()
