"""What runs the tests and measures the product: the runner, the kernel lab, benchmarks and long runs."""
