foreach(area IN ITEMS client answers guards lifetime)
  ls_python_test(serve_${area} serve.test_${area})
endforeach()
