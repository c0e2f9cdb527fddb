foreach(area IN ITEMS faults resume agreement doctor launch hosts)
  ls_python_test(cluster_${area} cluster.test_${area})
endforeach()
