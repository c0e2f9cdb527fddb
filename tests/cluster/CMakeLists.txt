foreach(area IN ITEMS faults resume agreement)
  ls_python_test(cluster_${area} cluster.test_${area})
endforeach()
