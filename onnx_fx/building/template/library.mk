# Builds the library again from its sources. CC and CFLAGS work as usual, and `make OPENMP=` gives
# a library that needs no OpenMP and runs on one thread.
PROCESSOR = @processor@
OPENMP = @openmp@
COMMON = @common@

OBJECTS = $(patsubst %.c,%.o,$(wildcard src/*.c))
FLAGS = $(PROCESSOR) @kernel@
src/program%.o: FLAGS = $(PROCESSOR) @generated@
src/runtime.o: FLAGS =

all: libNAME.so

libNAME.so: $(OBJECTS)
	$(CC) $(COMMON) $(OPENMP) $(CFLAGS) -shared $^ -o $@.new -lm && mv $@.new $@

src/%.o: src/%.c
	$(CC) $(COMMON) $(FLAGS) $(OPENMP) $(CFLAGS) -Isrc/library -c $< -o $@

clean:
	rm -f src/*.o

.PHONY: all clean
