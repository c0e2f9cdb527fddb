# tests/on-gpu runs the classes Gpu and RealGpu.
ls_python_test(parity_criterion parity.test_reference)
ls_python_test(parity_cpu parity.test_parity.Cpu)
ls_python_test(parity_emulated parity.test_parity.Emulated)
ls_python_test(parity_hopper_mla parity.test_hopper_mla.Emulated)
ls_python_test(parity_hopper_prefill parity.test_hopper_prefill.Emulated)
ls_python_test(parity_real_cpu parity.test_parity.RealCpu)
ls_python_test(parity_real_emulated parity.test_parity.RealEmulated)
ls_python_test(parity_8_bits_cpu parity.test_8_bits.Cpu)
ls_python_test(parity_8_bits_striped parity.test_8_bits.CpuStriped)
ls_python_test(parity_8_bits_emulated parity.test_8_bits.Emulated)
ls_python_test(parity_8_bits_real parity.test_8_bits.RealCpu)
# The longest starts first.
set_tests_properties(parity_emulated PROPERTIES COST 100)
