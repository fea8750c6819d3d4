halfpipe_library(ops SOURCES evaluate.cc rounded_table.cc PUBLIC halfpipe_tensor)
