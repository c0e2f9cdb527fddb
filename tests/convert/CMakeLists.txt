ls_python_test(convert convert.test_convert)
