"""Running a model that is larger than the GPU: the memory plan, the expert cache and its host slots in RAM."""
