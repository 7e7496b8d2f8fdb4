"""IPython's syntax and magics. These modules are not in the bundle: a cell that needs them asks the host."""
