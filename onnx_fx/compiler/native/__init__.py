"""Run a loop's steps without Python: inductor compiles one step, and a C++ driver repeats it."""
