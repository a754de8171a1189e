"""How kernels run: as steps, cut into tasks for the threads, and recorded in graphs."""
