# One library a folder. Each depends only on those above it.
nybble_library(core Threads::Threads)
nybble_library(format nybble_core)
add_subdirectory(backend)
nybble_library(autograd nybble_backend)
nybble_library(ops nybble_autograd)
nybble_library(nn nybble_ops)
nybble_library(models nybble_nn)
nybble_library(engine nybble_models)
nybble_library(train nybble_engine)
add_subdirectory(compress)
nybble_library(bench nybble_train)
nybble_library(games nybble_core)
nybble_library(text nybble_core)

add_library(nybble INTERFACE)
add_library(nybble::nybble ALIAS nybble)
target_link_libraries(nybble INTERFACE nybble_train nybble_compress nybble_bench
  nybble_games nybble_text)
