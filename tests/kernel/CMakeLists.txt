# The same stage tests run on the CPU platform, under sanitizers, and on both GPU platforms in the emulator.
set(cases embedding qkv mixer output gate_up down head weights rows sampler exponential fp8 noise stop stall)

add_library(emulator STATIC emulator/machine.cpp)
target_link_libraries(emulator PUBLIC kernel_headers)

function(add_stage_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "OPTIONS;CASES")
  add_executable(${name} stages.cpp)
  target_link_libraries(${name} PRIVATE packer emulator)
  target_include_directories(${name} BEFORE PRIVATE emulator)
  target_compile_options(${name} PRIVATE -Og -DMK_QUICK_BUILD ${arg_OPTIONS})
  target_link_options(${name} PRIVATE ${arg_OPTIONS})
  foreach(case IN LISTS arg_CASES)
    add_test(NAME ${name}.${case} COMMAND ${name} ${case})
    set_tests_properties(${name}.${case} PROPERTIES TIMEOUT 300)
  endforeach()
endfunction()

add_stage_tests(cpu CASES ${cases} OPTIONS -fsanitize=address,undefined -fno-sanitize-recover=all)
add_stage_tests(cpu_races CASES rows sampler stall OPTIONS -fsanitize=thread)
# The AVX512-BF16 kernel's widths and order of sums, on any processor.
add_stage_tests(cpu_pairs CASES qkv mixer down head weights codes rows
  OPTIONS -DMK_FORMATS=0b111111111 -DMK_VECTOR_BYTES=64 -DMK_PAIRS_IN_SOFTWARE=true)
add_stage_tests(nvidia CASES ${cases} OPTIONS -DMK_TEST_GPU=90)
add_stage_tests(amd CASES embedding qkv mixer output gate_up down head weights rows exponential fp8 noise stop stall
  OPTIONS -DMK_TEST_GPU=942)
add_stage_tests(ampere CASES down head weights stop stall OPTIONS -DMK_TEST_GPU=80)

# Every quantised format, with and without shuffled columns.
set(products qkv output gate_up down head codes rows)
set(formats -DMK_TEST_FORMATS=0b111111000)
add_stage_tests(cpu_quantised CASES ${products} OPTIONS ${formats} -fsanitize=address)
add_stage_tests(nvidia_quantised CASES ${products} OPTIONS ${formats} -DMK_TEST_GPU=90)
add_stage_tests(amd_quantised CASES qkv down codes OPTIONS ${formats} -DMK_TEST_GPU=942)
add_stage_tests(ampere_quantised CASES qkv codes OPTIONS ${formats} -DMK_TEST_GPU=80)

# A recurrent layer, gated attention with sinks, and experts.
set(hybrid mixer experts rows stall)
add_stage_tests(cpu_hybrid CASES ${hybrid} OPTIONS -DMK_TEST_HYBRID=true -fsanitize=address,undefined -fno-sanitize-recover=all)
add_stage_tests(nvidia_hybrid CASES ${hybrid} OPTIONS -DMK_TEST_HYBRID=true -DMK_TEST_GPU=90)
add_stage_tests(amd_hybrid CASES ${hybrid} OPTIONS -DMK_TEST_HYBRID=true -DMK_TEST_GPU=942)

# pytest has shorter cases of the same on whole models, and runs these only with -m slow.
set_tests_properties(nvidia.sampler amd.rows amd_hybrid.rows nvidia_hybrid.rows PROPERTIES LABELS slow)
