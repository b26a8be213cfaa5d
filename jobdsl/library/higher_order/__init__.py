"""Higher-order functions over elements, groups, windows and matrix axes."""
