"""Speed and memory, each as a ratio to a peer timed in the same run. See docs/performance.md."""
