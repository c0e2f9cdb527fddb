foreach(area IN ITEMS faults resume agreement launch)
  ls_python_test(cluster_${area} cluster.test_${area})
endforeach()
