# build/rankscope-mpi.so, built where Open MPI's mpicc and headers are found. MPICC= builds none.
# The tests' packages bring both, so the flags are asked for only when the module is compiled.
MPICC ?= mpicc
MPI_FLAGS = $(patsubst %,-isystem %,$(shell $(MPICC) --showme:incdirs)) -fPIC

build/release/engine/comm/mpi/% build/lint/engine/comm/mpi/%: FILE_FLAGS = $(MPI_FLAGS)

build/rankscope-mpi.so: build/release/engine/comm/mpi/mpi.o
	@echo 'LINK $@'
	@$(CC) $(LDFLAGS) -shared -Wl,-z,defs $^ $(shell $(MPICC) --showme:link) -o $@

ifneq ($(MPICC),)
ifneq ($(wildcard $(addsuffix /mpi.h,$(shell $(MPICC) --showme:incdirs 2>/dev/null))),)
all run server-example: build/rankscope-mpi.so
else
build/release/engine/comm/mpi/mpi.o: | build/packages/test
endif
test: build/rankscope-mpi.so
endif
