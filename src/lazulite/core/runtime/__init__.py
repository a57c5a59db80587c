"""Where and when arrays are evaluated: devices, memory, processes, and views of the work."""
