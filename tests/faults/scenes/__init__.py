"""Each function here is the whole of a program. It fails by raising, and imports no pytest."""
