nybble_library(backend/cpu nybble_core)
