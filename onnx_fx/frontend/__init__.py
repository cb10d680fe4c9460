"""From a file to a module, in the stages that `loading` lists."""
