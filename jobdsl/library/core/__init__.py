"""Named operators, casts, and the functions that build, search, sort and mutate containers."""
